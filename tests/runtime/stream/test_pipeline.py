"""The queues' promises, with an engine that waits to be told."""

import errno
import io
import json
import threading
import time
import uuid
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.iq_scenes import scene
from tests.support.service import eventually
from usct_edge.runtime import FrameError, UsctError, load
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.engines.outcome import Ticket
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.probes.roster import Roster
from usct_edge.runtime.readers import npy
from usct_edge.runtime.stream import sources
from usct_edge.runtime.stream.output_folder import OutputFolder
from usct_edge.runtime.stream.pipeline import Pipeline
from usct_edge.runtime.stream.shutdown import Shutdown
from usct_edge.runtime.writers import log
from usct_edge.runtime.writers.formats import chosen_formats

FRAME = scene(shape=(32, 40))[0]


@pytest.fixture(scope="module")
def denoiser():
    with load("a2a", "cpu") as engine:
        yield engine


@pytest.fixture
def gated(denoiser, monkeypatch):
    gate, run = SimpleNamespace(open=threading.Event(), entered=threading.Event()), denoiser.backend.run
    monkeypatch.setattr(denoiser.backend, "run", lambda frame: (gate.entered.set(), gate.open.wait(), run(frame))[2])
    yield gate
    gate.open.set()


def pipeline_into(written, engine):
    return Pipeline(Roster(model_of(engine)), lambda outcome, probe: written.append(outcome), Shutdown())


def test_overload_keeps_the_newest_live_frames_and_logs_the_rest_in_order(denoiser, gated):
    written = []
    with pipeline_into(written, denoiser) as pipeline:
        for index in range(8):
            pipeline.submit(Frame("live", index, FRAME, is_live=True))
            gated.entered.wait()
        gated.open.set()
    assert [outcome.ticket.number for outcome in written] == list(range(8))
    assert [outcome.status for outcome in written] == ["ok", *["dropped"] * 5, "ok", "ok"]
    assert pipeline.counts["dropped"] == 5 and written[1].line()["fault"] == "overtaken"
    assert "Frame(source='live', index=1" in repr(written[1])


def test_recorded_frames_wait_and_reading_runs_only_a_little_ahead(denoiser, gated):
    read, written = [], []
    with pipeline_into(written, denoiser) as pipeline:
        pipeline.feed(read.append(index) or Frame("file", index, FRAME * (1 + index)) for index in range(30))
        eventually(lambda: len(read) == 4)  # in the engine, two queued, and in the reader's hand
        time.sleep(0.1)
        assert len(read) == 4
        gated.open.set()
        pipeline.shutdown.wait()
    levels = [abs(outcome.result.iq).mean() / abs(written[0].result.iq).mean() for outcome in written]
    np.testing.assert_allclose(levels, np.arange(1, 31), rtol=1e-4)


@pytest.mark.parametrize("lasting", [False, True])
def test_an_engine_that_fails_once_rejects_a_frame_and_one_that_stays_broken_ends_the_run(
    denoiser, monkeypatch, lasting
):
    run, calls, written = denoiser.backend.run, [], []

    def failing(frame):
        calls.append(0)
        if len(calls) == 2 or (lasting and len(calls) > 2):
            raise MemoryError
        return run(frame)

    monkeypatch.setattr(denoiser.backend, "run", failing)
    pipeline = pipeline_into(written, denoiser).__enter__()
    for index in range(3):
        pipeline.submit(Frame("file", index, FRAME))
    if lasting:
        with pytest.raises(MemoryError):
            pipeline.__exit__()
    else:
        pipeline.__exit__()
    assert [outcome.status for outcome in written] == ["ok", *(["dropped"] * 2 if lasting else ["rejected", "ok"])]


class FillingDisk(io.FileIO):
    room = 1 << 30

    def write(self, content):
        return super().write(content[: FillingDisk.room])


@pytest.mark.parametrize("live", [True, False])
def test_a_full_disk_stops_a_recording_but_not_live_imaging(denoiser, tmp_path, monkeypatch, caplog, live):
    def no_space(array):
        yield b"the start"
        raise OSError(errno.ENOSPC, "No space left on device")

    def write(number):
        writer.write(probe.serve(Frame("scan", number, FRAME), Ticket(uuid.uuid4(), number, "m")), probe)

    probe = Roster(model := model_of(denoiser)).last_used
    monkeypatch.setattr(log, "FileIO", FillingDisk)
    with closing(OutputFolder(tmp_path, chosen_formats("npy", model.formats()), model, live=live)) as writer:
        write(0)
        with monkeypatch.context() as full:
            full.setattr(FillingDisk, "room", 20)
            full.setattr(npy, "parts", no_space)
            if not live:
                with pytest.raises(UsctError, match="No space left"):
                    write(1)
                return
            write(1), write(2)
            assert len((tmp_path / "frames.jsonl").read_text().splitlines()) == 1 and "No space" in writer.fault
        write(3)
    lines = list(map(json.loads, (tmp_path / "frames.jsonl").read_text().splitlines()))
    assert [(bool(line["files"]), "unsaved" in line) for line in lines] == [(1, 0), (0, 1), (0, 1), (1, 0)]
    assert {path.name for path in tmp_path.iterdir()} == {
        "frames.jsonl",
        "run.json",
        "scan_000000.npy",
        "scan_000003.npy",
    }
    assert caplog.text.count("Imaging goes on") == 1 and not writer.fault


NUMBERS = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.complex_number_dtypes()


@given(arrays.arrays(NUMBERS, arrays.array_shapes(max_dims=4)), st.sampled_from("CF"), st.data())
def test_our_npy_agrees_with_numpys_and_notices_any_cut(array, order, data):
    np.save(theirs := io.BytesIO(), np.asarray(array, order=order))
    content = theirs.getvalue()
    np.testing.assert_array_equal(npy.array_in(np.frombuffer(content, np.uint8)), array)
    np.testing.assert_array_equal(np.load(io.BytesIO(b"".join(npy.parts(np.asarray(array, order=order))))), array)
    with pytest.raises(FrameError):
        npy.array_in(np.frombuffer(content, np.uint8)[: data.draw(st.integers(0, len(content) - 1))])


@pytest.mark.parametrize(
    ("tail", "code", "reason"),
    [
        (lambda whole: whole[:-5], Code.UNREADABLE, "cut short"),
        (lambda whole: b"junk" + whole, Code.UNREADABLE, "not in .npy form"),
        (None, Code.TOO_LARGE, "limit"),
    ],
)
def test_a_stream_gives_frames_and_stacks_and_says_where_it_broke(denoiser, tail, code, reason):
    stream, stack = io.BytesIO(), np.stack([2 * FRAME, 3 * FRAME])
    for array in (FRAME, stack, np.asfortranarray(2 * stack)):
        np.save(stream, array)
    if tail:
        stream.write(tail(b"".join(npy.parts(FRAME))))
    else:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<c8", "fortran_order": False, "shape": (8, 9000, 9000)})
    *good, last = sources.from_stream(io.BufferedReader(io.BytesIO(stream.getvalue())), model_of(denoiser))
    np.testing.assert_array_equal([frame.samples for frame in good], [n * FRAME for n in (1, 2, 3, 4, 6)])
    assert (last.index, last.fault.code) == (5, code) and reason in last.fault.reason


def test_a_replay_keeps_its_rate_after_a_pause_in_its_source(monkeypatch):
    clock = SimpleNamespace(now=100.0)

    def wait(seconds):
        clock.now += max(0, seconds)

    def frames():
        yield Frame("a", 0)
        wait(5)
        yield from (Frame("b", index) for index in range(3))

    monkeypatch.setattr(sources, "time", SimpleNamespace(monotonic=lambda: clock.now))
    times = [clock.now for _ in sources.paced(sources.timed(frames(), 20), SimpleNamespace(wait=wait))]
    assert times == pytest.approx([100, 105, 105.05, 105.1])
