"""Standard input, a watched folder and replay, through the command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

from tests.support.iq_scenes import scene
from tests.support.service import COMMAND, Service, eventually
from usct_edge.runtime import load
from usct_edge.runtime.readers import npy

FRAMES = np.stack([scene(shape=(48, 56), seed=seed)[0] for seed in range(6)])


def test_standard_input_loses_no_frame(tmp_path):
    arguments = "run", "--engine", "a2a", "--input", "-", "--output", tmp_path, "--format", "npy", "--json"
    frames = np.tile(FRAMES, (10, 1, 1, 1))
    done = subprocess.run(
        [*COMMAND, *arguments], input=b"".join(b"".join(npy.parts(f)) for f in frames), capture_output=True
    )
    assert done.returncode == 0 and json.loads(done.stdout)["ok"] == 60
    with load("a2a", "cpu") as engine:
        np.testing.assert_allclose(np.load(tmp_path / "stdin_000059.npy"), engine(FRAMES[5]).iq, atol=1e-5)


def test_sigterm_ends_a_run_that_waits_on_its_pipe(tmp_path):
    with Service(tmp_path, "a2a", "--input", "-", stdin=subprocess.PIPE) as service:
        service.process.stdin.writelines(npy.parts(FRAMES))
        service.process.stdin.flush()
        eventually(lambda: service.client.status()["frames"]["in"] == 6)
        assert service.stop() == 0
    assert [line["status"] for line in service.log()] == ["ok"] * 6


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a file is judged by how long it has stayed the same.")
def test_a_watched_file_is_taken_once_and_only_when_it_is_finished(tmp_path):
    (folder := tmp_path / "in").mkdir()
    np.save(folder / "early.npy", FRAMES[0])
    (folder / "notes.txt").write_text("not a frame")
    with Service(tmp_path, "a2a", "--input", folder, "--watch", "--format", "npy") as service:
        # Each of these is still for a while, and the first two look whole from the start.
        mapped = np.lib.format.open_memmap(folder / "mapped.npy", "w+", np.complex64, FRAMES[1].shape)
        with h5py.File(folder / "open.h5", "w", locking=False) as file:
            file.create_dataset("iq", FRAMES[2].shape, np.complex64)[0] = FRAMES[2][0]
            file.flush()
            content = b"".join(npy.parts(FRAMES[3]))
            (folder / "paused.npy").write_bytes(content[:5000])
            # Files are looked at in order, so once a later one is taken, these two have been passed over.
            np.save(folder / "witness.npy", FRAMES[0])
            eventually(lambda: len(service.log()) >= 2)
            mapped[:], file["iq"][:] = FRAMES[1], FRAMES[2]
        del mapped
        (folder / "paused.npy").write_bytes(content)
        eventually(lambda: len(service.log()) >= 5)
        np.save(folder / "early.npy", FRAMES[4])
        eventually(lambda: len(service.log()) >= 6)
        assert service.stop() == 0
    lines = service.log()
    assert lines.pop(1)["source"] == "witness.npy"
    lines[1:4] = sorted(lines[1:4], key=lambda line: line["source"])
    assert [line["source"] for line in lines] == ["early.npy", "mapped.npy", "open.h5", "paused.npy", "early.npy"]
    with load("a2a", "cpu") as engine:
        for line, frame in zip(lines, FRAMES, strict=False):
            np.testing.assert_allclose(np.load(service.output / line["files"]["npy"]), engine(frame).iq, atol=1e-5)


def test_a_replayed_frame_never_comes_before_its_time(cli, tmp_path):
    np.save(tmp_path / "cine.npy", FRAMES)
    began = time.monotonic()
    cli("run", "--engine", "a2a", "--input", tmp_path / "cine.npy", "--replay", 10, "--output", tmp_path / "out")
    assert time.monotonic() - began >= 0.5
    lines = list(map(json.loads, (tmp_path / "out/frames.jsonl").read_text().splitlines()))
    assert [line["index"] for line in lines] == list(range(6)) and lines[0]["arrived"] < lines[5]["arrived"]


def test_a_replay_that_is_too_fast_accounts_for_every_frame(tmp_path):
    np.save(tmp_path / "cine.npy", np.tile(FRAMES, (1, 1, 4, 4)))
    with Service(tmp_path, "a2a", "--input", tmp_path / "cine.npy", "--replay", 5000, "--loop") as service:
        eventually(lambda: service.client.status()["frames"]["ok"] > 10)
        assert service.stop() == 0
        summary = service.process.stdout.read().decode()
    lines = service.log()
    assert [(line["frame"], line["index"]) for line in lines] == [(n, n % 6) for n in range(len(lines))]
    dropped = sum(line["status"] == "dropped" for line in lines)
    assert dropped and f"{len(lines) - dropped} ok" in summary and f"{dropped} dropped" in summary
    assert lines[-1]["status"] == "ok" and "Dropped frame" in service.errors.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--watch", "describe an --input"),
        ("--input x.npy --watch", "needs a folder"),
        ("--input x.npy --loop", "--replay"),
        ("--input x.npy --live", "--replay"),
        ("--input - --axes z,x,aperture", "for files"),
        ("--input x.npy --format dicom-cine", "--frame-rate"),
        ("--input x.npy --pixel-mm 0,1", "not a pixel spacing"),
        ("--input x.npy --replay nan", "nan"),
        ("--host 0.0.0.0", "needs a token"),
        ("--tls-key x.npy", "--tls-cert"),
        ("--tls-cert x.npy", "cannot be read as a certificate"),
    ],
)
def test_options_that_cannot_work_are_refused_before_anything_is_written(cli, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", FRAMES)
    assert message in cli("run", "--engine", "a2a", *options.split(), status=2).output
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="It needs named pipes and SIGHUP.")
def test_a_watch_outlives_a_pipe_and_the_loss_of_its_folders_and_ends_well_on_a_hangup(tmp_path):
    (folder := tmp_path / "in").mkdir()
    os.mkfifo(folder / "a.npy")
    np.save(folder / "b.npy", FRAMES[0])
    with Service(tmp_path, "a2a", "--input", folder, "--watch") as service:
        eventually(service.log)
        shutil.rmtree(folder), shutil.rmtree(service.output)
        eventually(lambda: "being waited for" in service.errors.read_text())
        folder.mkdir()
        np.save(folder / "c.npy", FRAMES[:2])
        eventually(lambda: service.client.status()["frames"]["ok"] == 3)
        service.process.send_signal(signal.SIGHUP), service.process.terminate()
        assert service.process.wait(30) == 1 and "was deleted" in service.errors.read_text()
    assert [line["frame"] for line in service.log()] == [1, 2]


def test_an_empty_stream_is_a_failure_and_nothing_is_reported_to_onnx_runtimes_maker(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_", "CI", "GITHUB_"))}
    (home := tmp_path / "home").mkdir()
    arguments = "run", "--engine", "a2a", "--input", "-", "--json"
    done = subprocess.run(
        [*COMMAND, *arguments], input=b"", capture_output=True, cwd=tmp_path, env=env | {"HOME": home, "TMPDIR": home}
    )
    assert done.returncode == 2 and "no frame" in json.loads(done.stdout)["error"]
    assert not list(home.iterdir())  # where its telemetry would keep an identifier and a queue


def test_a_mistake_or_a_signal_gives_status_2_and_json(cli, monkeypatch):
    assert "--frames" in json.loads(cli("bench", "--frames", 0, "--json", status=2).stdout)["error"]
    assert "does not exist" in cli("bench", "--input", "absent", status=2).output
    monkeypatch.setattr("usct_edge.runtime.models.loading.load", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert "signal" in json.loads(cli("bench", "--json", status=2).stdout)["error"]
