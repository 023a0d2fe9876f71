"""An output folder has one owner, and a run that is stopped, killed or short of disk loses nothing."""

import errno
import os
import subprocess
import threading
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
from scipy.io import loadmat

from benchmarks.runtime.resumes import kill_watchers
from tests.support.iq_scenes import scene
from tests.support.service import COMMAND, Service, eventually
from usct_edge.runtime import load
from usct_edge.runtime.commands.assembly import Run
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.models.a2a import formats
from usct_edge.runtime.models.mux.history import read_history
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.probes.roster import Roster
from usct_edge.runtime.readers import npy
from usct_edge.runtime.stream import journal, sources, watching
from usct_edge.runtime.stream.ownership import Resumes
from usct_edge.runtime.stream.shutdown import Shutdown
from usct_edge.runtime.writers import rotation
from usct_edge.runtime.writers.formats import chosen_formats
from usct_edge.runtime.writers.log import Log, read_log

FRAMES = np.stack([scene(shape=(32, 40), seed=seed)[0] for seed in range(6)])


@pytest.fixture(scope="module")
def model():
    with load("a2a", "cpu") as engine:
        yield model_of(engine)


@pytest.fixture
def watch(model, tmp_path, monkeypatch):
    """Return a context in which tmp_path/in is watched. It yields a function that waits for so many lines."""
    (folder := tmp_path / "in").mkdir()
    monkeypatch.setattr(watching, "CLOSED_S", 0)
    monkeypatch.setattr(watching, "UNKNOWN_S", 0)
    monkeypatch.setattr(watching, "POLL_INTERVAL_S", 0.01)

    def log(count):
        return eventually(lambda: len(lines := list(read_log(tmp_path / "out/frames.jsonl"))) >= count and lines)

    @contextmanager
    def watched(names="npy"):
        wanted, resumes = chosen_formats(names, model.formats()), Resumes.of(folder, model.engine.manifest)
        run = Run(Roster(model), tmp_path / "out", wanted, is_live=True, resumes=resumes, watched=folder)
        with run.started(shutdown := Shutdown()) as (pipeline, output):
            pipeline.feed(watching.Watcher(folder, model.open_frames, output.journal, shutdown.stopping))
            yield log

    return watched


def put(path, frames):
    """Save frames in one step, so that the watcher never sees half of them."""
    np.save(hidden := path.with_name(".new.npy"), frames)
    hidden.replace(path)


def places(lines):
    return [(line["source"], line["index"]) for line in lines]


def test_a_watch_that_is_killed_and_started_again_gives_each_frame_one_result_and_one_place_in_a_clip(tmp_path):
    assert kill_watchers(tmp_path, 2, np.random.default_rng(0), cine_frames=12)["clips"] >= 3


def test_a_watch_resumes_after_its_inputs_were_archived_and_after_its_journal_was_lost(watch, tmp_path):
    for name in "ab":
        put(tmp_path / f"in/{name}.npy", FRAMES[:2])
    with watch() as log:
        log(4)
    (tmp_path / "in/a.npy").unlink()
    for count, name in ((5, "c"), (6, "d")):
        put(tmp_path / f"in/{name}.npy", FRAMES[0])
        with watch() as log:
            lines = log(count)
        (tmp_path / "out" / journal.JOURNAL).unlink()
    assert places(lines) == [("a.npy", 0), ("a.npy", 1), ("b.npy", 0), ("b.npy", 1), ("c.npy", 0), ("d.npy", 0)]
    assert (
        [line["frame"] for line in lines]
        == list(range(6))
        == [int(p.stem[-6:]) for p in sorted(tmp_path.glob("out/*.npy"))]
    )


def test_only_the_new_or_changed_frames_of_a_file_are_taken(watch, tmp_path):
    with watch() as log:
        for count in (2, 4):
            with h5py.File(tmp_path / "in/.cine.h5", "w") as file:
                file["iq"] = FRAMES[:count]
            (tmp_path / "in/.cine.h5").replace(tmp_path / "in/cine.h5")
            log(count)
        with h5py.File(tmp_path / "in/cine.h5", "r+", locking=False) as file:
            file["iq"][1] = FRAMES[5]
        log(5)
        put(tmp_path / "in/last.npy", FRAMES[0])
        assert [index for _, index in places(log(6))] == [0, 1, 2, 3, 1, 0]


def test_a_file_that_is_replaced_before_it_is_read_is_logged(model, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "CLOSED_S", np.inf)
    monkeypatch.setattr(watching, "POLL_INTERVAL_S", 0)
    (folder := tmp_path / "in").mkdir()

    def steps():
        for frame in FRAMES[:3]:
            np.save(folder / "scan.npy", frame)
            (folder / "scan.npy").replace(folder / "a.npy")
            yield from (False, False)
        (folder / "a.npy").rename(folder / "b.npy")  # A file that was only renamed is not lost.
        yield from (False, True)

    stopping, script = threading.Event(), steps()
    monkeypatch.setattr(stopping, "wait", lambda seconds: next(script))
    lost = list(watching.Watcher(folder, model.open_frames, journal.Journal(tmp_path), stopping))
    assert [(frame.source, frame.fault.code) for frame in lost] == [("a.npy", "overtaken")] * 2


def test_a_full_disk_is_logged_and_the_frames_and_clips_are_saved_when_there_is_room(watch, tmp_path, monkeypatch):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(journal, "RETRY_AFTER_S", 0)
    with watch("mat-cine") as log:
        with monkeypatch.context() as full:
            full.setattr(formats, "save_mat", no_space)
            put(tmp_path / "in/a.npy", FRAMES[:3])
            (failed,) = eventually(lambda: (clips := tmp_path / "out/clips.jsonl").exists() and list(read_log(clips)))
        assert (failed["frames"], failed["files"]) == (3, {}) and "No space" in failed["unsaved"]
    assert loadmat(tmp_path / "out/a_000000.cine.mat")["frame"].ravel().tolist() == [0, 1, 2]
    with watch() as log:
        with monkeypatch.context() as full:
            full.setattr(npy, "parts", no_space)
            (tmp_path / "in/b.npy").hardlink_to(tmp_path / "in/a.npy")
            assert "No space" in log(4)[3]["unsaved"]
        eventually(lambda: len(list(tmp_path.glob("out/b_*.npy"))) >= 3)
    assert sorted(line["index"] for line in log(1) if "npy" in line["files"]) == [0, 1, 2]


def test_a_cines_clip_is_finished_when_the_cine_ends(watch, tmp_path):
    put(tmp_path / "in/a.npy", FRAMES)
    with watch("mat-cine"):
        eventually((tmp_path / "out/a_000000.cine.mat").exists)
        assert loadmat(tmp_path / "out/a_000000.cine.mat")["iq"].shape == (32, 40, 4, 6)


def test_a_service_owns_its_folder_and_goes_on_in_it_after_a_kill(tmp_path, cli):
    np.save(tmp_path / "scan.npy", FRAMES[0])
    other = "run", "--engine", "a2a", "--input", tmp_path / "scan.npy", "--output", tmp_path / "out"
    for number in range(2):
        with Service(tmp_path, "a2a", "--format", "npy,mat-cine") as service:
            assert service.client(FRAMES[number])[1]["frame"] == number
            eventually(lambda: len(service.log()) == number + 1)  # noqa: B023
            assert "Another run is writing" in cli(*other, "--overwrite", status=2).output
    assert "already holds results" in cli(*other, status=2).output
    names = sorted(path.name for path in tmp_path.glob("out/http_*"))
    assert names == [f"http_00000{number}{ending}" for number in (0, 1) for ending in (".cine.mat", ".npy")]


def test_runs_that_start_together_get_folders_of_their_own(tmp_path):
    np.save(tmp_path / "cine.npy", FRAMES)
    command = *COMMAND, "run", "--engine", "a2a", "--input", "cine.npy", "--format", "npy"
    assert [run.wait() for run in [subprocess.Popen(command, cwd=tmp_path) for _ in range(3)]] == [0] * 3
    assert [len(list(read_log(log))) for log in tmp_path.glob("out*/frames.jsonl")] == [6] * 3


def test_a_file_that_changes_while_it_is_read_gets_one_line_for_the_rest(model, tmp_path):
    np.save(path := tmp_path / "cine.npy", FRAMES)
    first = next(frames := sources.from_file(path, model.open_frames))
    with path.open("r+b") as file:
        file.seek(-8, 2)
        file.write(bytes(8))
    os.utime(path, ns=(0, 0))
    (last,) = frames
    assert first.fault is None and last.index is None and "changed while frame 1" in last.fault.reason


def test_a_loop_of_links_in_a_folder_is_one_rejected_file(cli, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "1.npy").symlink_to("1.npy")
    np.save(folder / "2.npy", FRAMES[0])
    cli("run", "--engine", "a2a", "--input", folder, "--output", tmp_path / "out", status=1)
    assert [line["status"] for line in read_log(tmp_path / "out/frames.jsonl")] == ["rejected", "ok"]


def test_a_log_drops_half_a_line_and_starts_again_when_it_is_renamed(tmp_path):
    (path := tmp_path / "frames.jsonl").write_text('{"frame": 0}\n{"fra')
    (log := Log(path)).append({"frame": 1})
    path.rename(tmp_path / "frames.jsonl.1")
    log.append({"frame": 2})
    log.close()
    assert [[line["frame"] for line in read_log(each)] for each in (tmp_path / "frames.jsonl.1", path)] == [[0, 1], [2]]


@pytest.mark.parametrize("names", ["none", "npy"])
def test_a_rotated_log_stays_bounded_and_gives_the_same_report(engine, sample, cli, tmp_path, monkeypatch, names):
    damaged = sample[0].copy()
    damaged[1:3, :, :, 60:68] = 0
    results, model, reports = [engine(sample[0]), engine(damaged)], model_of(engine), []
    monkeypatch.setattr(type(engine), "__call__", lambda self, samples: results[len(samples)])
    frames = [Frame("http", n, np.empty(int(n % 4 == 1)), probe="AB"[n % 7 == 0]) for n in range(60)]
    for folder, limit in ((tmp_path / "whole", np.inf), (tmp_path / "rotated", 3000)):
        monkeypatch.setattr(rotation, "SEGMENT_BYTES", limit)
        with Run(Roster(model), folder, chosen_formats(names, model.formats()), is_live=True).started(
            Shutdown()
        ) as run:
            for frame in frames:
                run[0].submit(frame)
        reports.append(read_history(folder, "A").as_json())
    assert reports[0] == reports[1] and reports[0]["receivers"]["intermittently failed"] == list(range(221, 229))
    assert len(list(folder.glob("frames.*.jsonl"))) == rotation.KEPT_SEGMENTS
    kept = sorted(line["frame"] for path in folder.glob("frames.*jsonl*") for line in read_log(path))
    assert kept == list(range(60)) if names == "npy" else 0 < len(kept) < 30
    np.save(tmp_path / "iq.npy", FRAMES[0])
    cli("run", "--engine", "a2a", "--input", tmp_path / "iq.npy", "--output", folder, "--format", "none", "--overwrite")
    assert sorted(path.name for path in folder.iterdir()) == [".lock", "frames.jsonl", "run.json"]
