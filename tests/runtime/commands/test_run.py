"""`run`, from users' files to the output folder."""

import json
import tracemalloc
from importlib.util import find_spec

import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.io
from PIL import Image

from usct_edge.runtime.models.mux.frames import open_frames
from usct_edge.runtime.writers.picture import LEFT, TOP


@pytest.fixture
def run(cli, tmp_path):
    def call(source, *options, status=0):
        return cli("run", "--engine", "mux", "--input", source, "--output", tmp_path / "out", *options, status=status)

    return call


@pytest.fixture
def pair(sample):
    frame = sample[0].astype(np.int16)
    return np.stack([frame, frame[:, ::-1, :, ::-1]]).reshape(2, 40, 1000, 161)


def log(folder):
    return [json.loads(line) for line in (folder / "out/frames.jsonl").read_text().splitlines()]


def save_zea(path, frames):
    """The layout of the Open-H-RF data card: the body probe's elements come first on both axes."""
    raw = np.zeros((len(frames), 20, 1000, 322, 1), np.float32)
    raw[:, :10, :, :161, 0], raw[:, :10, :, 161:, 0] = frames[:, :10], frames[:, 10:20]
    raw[:, 10:, :, 161:, 0], raw[:, 10:, :, :161, 0] = frames[:, 20:30], frames[:, 30:]
    with h5py.File(path, "w") as file:
        file.create_dataset("tracks/track_0/data/raw_data", data=raw, **hdf5plugin.Blosc())
        file["description"] = "a scalar"


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", np.save),
        ("b.npy", lambda path, x: np.save(path, np.asfortranarray(x.reshape(2, 4, 10, 1000, 161)))),
        ("c.npz", lambda path, x: np.savez(path, notes=np.arange(3), rf=x)),
        ("d.npz", lambda path, x: np.savez_compressed(path, np.asfortranarray(x))),
        ("é $(x) '.hdf5", save_zea),
    ],
)
def test_every_layout_gives_the_engines_maps(run, engine, pair, tmp_path, name, save):
    save(tmp_path / name, pair)
    run(tmp_path / name, "--format", "npy")
    lines = log(tmp_path)
    assert [(line["frame"], line["source"], line["status"]) for line in lines] == [(0, name, "ok"), (1, name, "ok")]
    assert lines[0]["model"] == engine.backend.digest and lines[1]["files"]["npy"].endswith("_000001.npy")
    for line, frame in zip(lines, pair, strict=True):
        np.testing.assert_allclose(np.load(tmp_path / "out" / line["files"]["npy"]), engine(frame).sos, atol=0.01)


def test_the_picture_shows_the_map_on_its_colour_scale(run, pair, tmp_path):
    np.save(tmp_path / "scan.npy", pair[0])
    run(tmp_path / "scan.npy", "--format", "npy, PNG,attention")
    files = {name: tmp_path / "out" / file for name, file in log(tmp_path)[0]["files"].items()}
    shades = np.array(Image.open(files["png"]))[TOP::2, LEFT::2][:401, :161]
    clear = shades <= 253  # The rest is the hatching of unsure places, which has a test of its own.
    assert clear.mean() > 0.9
    speeds = np.load(files["npy"]).clip(1380, 1700)
    np.testing.assert_allclose(1380 + shades[clear] * (320 / 253), speeds[clear], atol=1.3)
    assert np.array(Image.open(files["attention"]).convert("L")).std() > 30


def test_bad_frames_and_files_do_not_stop_the_rest(run, pair, tmp_path):
    (folder := tmp_path / "in").mkdir()
    frames = pair.astype(np.float32)
    frames[0, 3, 5, 7] = np.nan
    np.save(folder / "scan2.npy", frames)
    np.save(folder / "scan10.npy", pair[0])
    (folder / "scan3.npy").touch()
    (folder / "._scan2.npy").write_text("a Mac's resource fork")
    run(folder, status=1)
    lines = log(tmp_path)
    assert [(line["source"], line["status"]) for line in lines] == [
        ("scan2.npy", "rejected"),
        ("scan2.npy", "ok"),
        ("scan3.npy", "rejected"),
        ("scan10.npy", "ok"),
    ]
    assert "(0, 3, 5, 7)" in lines[0]["reason"] and "empty" in lines[2]["reason"]
    assert len(list(tmp_path.glob("out/*.npy"))) == len(list(tmp_path.glob("out/*.png"))) == 2


def cut(save):
    def write(path, frames):
        save(path, frames)
        path.write_bytes(path.read_bytes()[:100_000])

    return write


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("x.npy", lambda path, x: None, "does not exist"),
        ("x.npy", lambda path, x: path.touch(), "it is empty"),
        ("x.npy", cut(np.save), "cut short"),
        ("x.npz", cut(np.savez), "cannot be read as waveforms"),
        ("x.h5", cut(save_zea), "truncated file"),
        ("x.npy", lambda path, x: np.save(path, x[..., :160]), "(2, 40, 1000, 160), but this model takes"),
        ("x.npy", lambda path, x: np.save(path, x[:0]), "holds no frames"),
        ("x.npy", lambda path, x: np.save(path, np.array([{}])), "cannot be read"),
        ("x.npy", lambda path, x: scipy.io.savemat(path, {"x": 1}, appendmat=False), "MATLAB file"),
        ("x.npz", lambda path, x: np.savez(path, a=x, b=x), "--key with one of: a, b"),
        ("x.csv", lambda path, x: path.write_text("1"), "Save it as one of"),
    ],
)
def test_an_unreadable_input_gives_one_message_and_no_output(run, pair, tmp_path, name, save, message):
    save(tmp_path / name, pair)
    output = run(tmp_path / name, status=2).output
    assert message in output and output.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_earlier_results_go_only_when_asked_and_nothing_else_ever_does(run, pair, tmp_path):
    np.savez(tmp_path / "scan.npz", both=pair, one=pair[1])
    run(tmp_path / "scan.npz", "--key", "both")
    (tmp_path / "out/mine_000009.npy").write_text("the user's own")
    before = {path.name: path.read_bytes() for path in tmp_path.glob("out/*")}
    assert "--overwrite" in run(tmp_path / "scan.npz", "--key", "one", status=2).output
    run(tmp_path / "absent.npz", "--overwrite", status=2)
    assert before == {path.name: path.read_bytes() for path in tmp_path.glob("out/*")}
    run(tmp_path / "scan.npz", "--key", "one", "--format", "npy", "--overwrite")
    left = sorted(path.name for path in tmp_path.glob("out/*"))
    assert (
        left == [".lock", "frames.jsonl", "mine_000009.npy", "run.json", "scan_000000.npy"] and len(log(tmp_path)) == 1
    )


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_a_long_file_is_read_one_frame_at_a_time(small, tmp_path, save):
    frame = np.ones(small.frame_shape, np.float32)
    save(tmp_path / "long", np.arange(100, dtype=np.float32).reshape(-1, 1, 1, 1, 1) * frame)
    tracemalloc.start()
    with open_frames(next(tmp_path.iterdir()), small) as frames:
        peaks = [frames[n].max() for n in range(len(frames))]
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peaks == list(range(100)) and most < 8 * frame.nbytes


def test_limits_come_from_a_file_as_windows_saves_it(run, pair, tmp_path):
    pair[0, [2, 12]] //= 4
    np.save(tmp_path / "scan.npy", pair[0])
    (tmp_path / "limits.toml").write_bytes(b"\xef\xbb\xbf# ours\r\ndead_db = -8\r\n")
    run(tmp_path / "scan.npy", "--limits", tmp_path / "limits.toml")
    assert log(tmp_path)[0]["health"]["dead_transmitters"] == [2]
    (tmp_path / "limits.toml").write_text("dead_dB = -8")
    assert "dead_dB" in run(tmp_path / "scan.npy", "--limits", tmp_path / "limits.toml", status=2).output


def test_bench_and_doctor_report(cli):
    facts = json.loads(cli("bench", "--frames", 5, "--device", "cpu", "--json").stdout)
    assert 0 < facts["p50_ms"] <= facts["p99_ms"] and facts["peak_memory_mb"] > facts["input_frames_mb"] > 100
    checks = json.loads(cli("doctor", "--json").stdout)["checks"]
    assert checks["run ONNX on the CPU"]["ok"] and checks["simulate, train, export onnx"]["ok"] == bool(
        find_spec("torch")
    )
