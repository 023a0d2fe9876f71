import json
import shutil
import socket
import subprocess
import sys

import h5py
import msgspec
import numpy as np
import pytest
import torch

from usct_edge.runtime import UsctError
from usct_edge.runtime.geometry import AcousticPath
from usct_edge.training.checkpoint import load_checkpoint
from usct_edge.training.mux import first_arrivals
from usct_edge.training.mux.dataset import open_dataset, training_sets
from usct_edge.training.mux.solver import FIDELITIES, simulate
from usct_edge.training.mux.trainer import Trainer, mirror


def weights(path):
    return load_checkpoint(path).network.state_dict()


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "--single-precision"),
        pytest.param("cuda", "--single-precision", marks=pytest.mark.gpu),
        pytest.param("cuda", "--mixed-precision", marks=pytest.mark.gpu),
    ],
)
def test_training_fits_its_data_better_than_any_constant(cli, needs, small, small_data, tmp_path, device, precision):
    needs(device == "cpu" or torch.cuda.is_available(), "PyTorch sees no GPU")
    options = "--epochs", 60, "--batch", 4, "--device", device, "--no-faults", precision
    cli("train", "mux", "--data", small_data, "--output", tmp_path / "m.pt", *options)
    data = open_dataset(small_data, small)
    frames, maps = (torch.tensor(np.stack(part)) for part in zip(*(data[n] for n in range(11)), strict=True))
    error, soft = (load_checkpoint(tmp_path / "m.pt").network(frames)["sos"] - maps).abs(), maps < 1750
    assert error[soft].median() < 0.5 * (maps[soft] - maps[soft].median()).abs().median()


@pytest.mark.parametrize("precision", ["--single-precision", "--mixed-precision"])
def test_an_interrupted_run_resumes_exactly(cli, small_data, tmp_path, monkeypatch, precision):
    command = (
        "train",
        "mux",
        "--data",
        small_data,
        "--epochs",
        2,
        "--batch",
        2,
        "--device",
        "cpu",
        precision,
        "--output",
    )
    cli(*command, tmp_path / "whole.pt")
    step = Trainer._step

    def interrupted(self, *arguments):
        if self.progress.step == 7:
            raise KeyboardInterrupt
        return step(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", interrupted)
        cli(*command, tmp_path / "parts.pt", status=2)
    assert "with seed=0" in cli(*command, tmp_path / "parts.pt", "--seed", 1, status=2).output
    assert "Resuming from step 7" in cli(*command, tmp_path / "parts.pt").output
    torch.testing.assert_close(weights(tmp_path / "parts.pt"), weights(tmp_path / "whole.pt"), rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["parts.pt", "whole.pt"]


TWO_PROCESSES = """
import os, sys, torch
from usct_edge.runtime.cli import main
from usct_edge.training.mux.trainer import Trainer

fit = Trainer.fit

def fit_and_tell(self, *arguments):
    scores = fit(self, *arguments)
    torch.save((self._indices(0), dict(self.network.named_parameters())), f"rank{self.rank}.bin")
    return scores

Trainer.fit = fit_and_tell
main()
"""


def test_two_processes_share_the_data_and_agree_on_the_weights(small_data, tmp_path):
    (tmp_path / "train.py").write_text(TWO_PROCESSES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    options = ["--data", small_data, "--output", "m.pt", "--epochs=2", "--batch=2", "--device=cpu", "--json"]
    output = subprocess.check_output(
        [*launch, f"--master-port={port}", "train.py", "train", "mux", *options], cwd=tmp_path, timeout=120
    )
    assert json.loads(output)["training"] | {"steps": 6, "processes": 2} == json.loads(output)["training"]
    (first, a), (second, b) = (torch.load(tmp_path / f"rank{rank}.bin") for rank in (0, 1))
    assert not set(first) & set(second)
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    torch.testing.assert_close(weights(tmp_path / "m.pt")["unet.head.weight"], a["unet.head.weight"].data)


def test_a_mirrored_scan_is_the_scan_of_the_mirrored_map(small, small_data):
    sos = torch.tensor(open_dataset(small_data, small)[0][1])
    frames, maps = mirror(simulate(sos, small, FIDELITIES["fast"])[None], sos[None], small, True, True)
    assert torch.equal(maps[0], sos.flip(0, 1))
    assert (frames[0] - simulate(maps[0], small, FIDELITIES["fast"])).norm() < 0.01 * frames.norm()
    lopsided = msgspec.structs.replace(small, sources=(0.0, 3.0, 9.0, 20.0, 30.0))
    assert torch.equal(mirror(frames, maps, lopsided, True, False)[1], maps)


@pytest.fixture
def release(small, small_data, tmp_path):
    """Six samples as OpenPros ships them: a bulk file, a one-sample file and the HDF5 re-release."""
    data = open_dataset(small_data, small)
    frames, maps = (np.stack(part) for part in zip(*(data[n] for n in range(6)), strict=True))
    for folder in ("data/3_01_ready", "speed_of_sound"):
        (tmp_path / folder).mkdir(parents=True)
    for name, part in (("3_01_P_2021-06-22", slice(3)), ("3_02_P_2021-07-13_k_1", slice(3, 4))):
        np.save(tmp_path / f"data/3_01_ready/{name}_data.npy", frames[part].reshape(-1, 20, 200, 41))
        np.save(tmp_path / f"speed_of_sound/{name}_sos.npy", maps[part, None])
    with h5py.File(tmp_path / "data/3_03_P_prostate_00.hdf5", "w") as file:
        body, rectal = (np.concatenate([frames[4:, a], frames[4:, b]], 3) for a, b in ((0, 1), (3, 2)))
        file["data/raw_data"] = np.concatenate([body, rectal], 1)[..., None]
        file["data/sos_map/values"], file["data/sos_map/coordinates"] = maps[4:, ..., None], np.zeros((65, 41, 3))
    return frames, maps


def test_openpros_is_read_as_distributed(release, small, tmp_path):
    data = open_dataset(tmp_path, small)
    assert len(data) == 6
    for n in range(6):
        np.testing.assert_array_equal(data[n][0], release[0][n])
        np.testing.assert_array_equal(data[n][1], release[1][n])
    (tmp_path / "test.txt").write_bytes(b"\xef\xbb\xbf3_01_ready/3_01_P_2021-06-22 \r\n\r\n3_03_ready\\3_03\r\n")
    training, validation = training_sets(tmp_path, small, None, tmp_path / "test.txt")
    assert (len(training), len(validation)) == (1, 5)
    np.testing.assert_array_equal(training[0][1], release[1][3])
    (tmp_path / "test.txt").write_text("3_0")
    with pytest.raises(UsctError, match="'3_0', which begins no file's name"):
        open_dataset(tmp_path, small, tmp_path / "test.txt")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data, sos: data.write_bytes(data.read_bytes()[:999]), "cut short"),
        (lambda data, sos: sos.unlink(), "has no partner"),
        (lambda data, sos: np.save(sos, np.load(sos) / 1000), "must be in m/s"),
        (lambda data, sos: np.save(sos, np.load(sos).repeat(2, 0)), "holds 2 maps"),
        (lambda data, sos: np.save(data, np.load(data) * np.nan), "NaN"),
    ],
)
def test_a_bad_sample_stops_training_and_is_named(cli, small_data, tmp_path, spoil, message):
    folder = shutil.copytree(small_data, tmp_path / "copy")
    spoil(folder / "data/pelvis_0_000005_data.npy", folder / "sos/pelvis_0_000005_sos.npy")
    output = cli("train", "mux", "--data", folder, "--output", tmp_path / "m.pt", "--epochs", 1, status=2).output
    assert message in output and "pelvis_0_000005" in output and not (tmp_path / "m.pt").exists()


def test_a_wrong_geometry_is_refused_and_then_fitted_from_first_arrivals(small, small_data):
    paths = tuple(AcousticPath(path.source, path.receiver, path.start_us and 25.0) for path in small.paths)
    wrong = msgspec.structs.replace(small, sources=(2.0, 9.0, 14.0, 21.0, 28.0), pulse_peak_us=4.0, paths=paths)
    with pytest.raises(UsctError, match="--fit-geometry"):
        first_arrivals.check(open_dataset(small_data, wrong))
    fitted = first_arrivals.fit(open_dataset(small_data, wrong))
    np.testing.assert_allclose(fitted.source_x_mm, small.source_x_mm, atol=0.1)
    np.testing.assert_allclose(fitted.receiver_x_mm, small.receiver_x_mm, atol=0.1)
    np.testing.assert_allclose(fitted.arrival_us(1500), small.arrival_us(1500), atol=0.25)
    first_arrivals.check(open_dataset(small_data, fitted))


@pytest.mark.parametrize("step", [first_arrivals.check, first_arrivals.fit])
def test_maps_that_are_upside_down_are_refused(small, small_data, step):
    with pytest.raises(UsctError, match="change top_probe"):
        step(open_dataset(small_data, msgspec.structs.replace(small, top_probe="body")))
