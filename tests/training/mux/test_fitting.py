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

from tests.conftest import SMALL_TOML
from usct_edge.runtime import UsctError
from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.models.mux.geometry import AcousticPath
from usct_edge.training.mux.data import first_arrivals
from usct_edge.training.mux.data.dataset import open_dataset, training_sets
from usct_edge.training.mux.fitting.augmentation import Mirrors
from usct_edge.training.mux.fitting.trainer import Trainer
from usct_edge.training.mux.simulation.fast_solver import simulate
from usct_edge.training.registry import load_checkpoint
from usct_edge.training.shared.muon import Muon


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
    options = "--epochs", 60, "--batch", 4, "--device", device, "--no-faults", precision, "--keep-anyway"
    cli("train", "mux", "--data", small_data, "--output", tmp_path / "m.pt", *options)
    data = open_dataset(small_data, small)
    frames, maps = (torch.tensor(np.stack(part)) for part in zip(*(data[n] for n in range(11)), strict=True))
    error, soft = (load_checkpoint(tmp_path / "m.pt").network(frames)["sos"] - maps).abs(), maps < 1750
    assert error[soft].median() < 0.5 * (maps[soft] - maps[soft].median()).abs().median()


@pytest.mark.parametrize("options", ["--single-precision --no-cache", "--mixed-precision --cache"])
def test_an_interrupted_run_resumes_exactly_and_only_on_its_own_data(
    cli, small_data, tmp_path, tmp_path_factory, monkeypatch, options
):
    options = f"--epochs 2 --batch 2 --device cpu --keep-anyway {options}".split()
    command = "train", "mux", "--data", small_data, *options, "--output"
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
    copied = shutil.copytree(small_data, tmp_path_factory.mktemp("copy") / "data", copy_function=shutil.copy)
    changed = sorted(copied.glob("data/*"))[3]
    np.save(changed, 2 * (frame := np.load(changed)))
    assert "on other training frames" in cli(*command, tmp_path / "parts.pt", "--data", copied, status=2).output
    np.save(changed, frame)
    (tmp_path / f".{'a' * 32}.partial").touch()  # as a kill during a save leaves it
    assert "Resuming from step 7" in cli(*command, tmp_path / "parts.pt", "--data", copied).output
    torch.testing.assert_close(weights(tmp_path / "parts.pt"), weights(tmp_path / "whole.pt"), rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["parts.pt", "whole.pt"]


TWO_PROCESSES = """
import os, sys, torch
from usct_edge.runtime.cli import main
from usct_edge.training.mux.fitting.trainer import Trainer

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
    options = [
        "--data",
        small_data,
        "--output",
        "m.pt",
        "--epochs=2",
        "--batch=2",
        "--device=cpu",
        "--keep-anyway",
        "--json",
    ]
    output = subprocess.check_output(
        [*launch, f"--master-port={port}", "train.py", "train", "mux", *options], cwd=tmp_path, timeout=600
    )
    assert json.loads(output)["training"] | {"steps": 6, "processes": 2} == json.loads(output)["training"]
    (first, a), (second, b) = (torch.load(tmp_path / f"rank{rank}.bin") for rank in (0, 1))
    assert not set(first) & set(second)
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    torch.testing.assert_close(weights(tmp_path / "m.pt")["unet.head.weight"], a["unet.head.weight"].data)


def test_a_mirrored_scan_is_the_scan_of_the_mirrored_map(small, small_data):
    sos, both = open_dataset(small_data, small)[0][1], Mirrors(True, True)
    frames = both.of_frames(torch.tensor(simulate(sos, small))[None], small)
    np.testing.assert_array_equal(mirrored := both.of_maps(torch.tensor(sos)).numpy(), sos[::-1, ::-1])
    assert np.linalg.norm(frames[0].numpy() - simulate(mirrored, small)) < 0.01 * frames.norm()
    lopsided = msgspec.structs.replace(small, sources=(0.0, 3.0, 9.0, 20.0, 30.0))
    assert Mirrors.allowed(small) == both and Mirrors.allowed(lopsided) == Mirrors(False, True)


def test_a_model_that_does_not_beat_a_flat_map_is_not_delivered_and_not_lost(cli, small_data, tmp_path):
    command = "train", "mux", "--data", small_data, "--output", tmp_path / "m.pt", "--epochs", 0.1, "--no-faults"
    assert "does not clearly beat a flat map" in cli(*command, status=1).output and not (tmp_path / "m.pt").exists()
    assert "Resuming from step 1 " in cli(*command, "--keep-anyway").output
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]


def test_fine_tuning_starts_from_the_checkpoint_and_fits_the_uncertainty_on_other_frames(
    cli, small, small_data, tmp_path
):
    options = "--data", small_data, "--output", tmp_path / "m.pt", "--epochs", 1, "--learning-rate", 1e-9, "--no-faults"
    assert "one of mux is needed" in cli("train", "mux", *options, "--continue-from", "a2a", status=2).output
    assert (
        "Leave out --preset" in cli("train", "mux", *options, "--continue-from=mux", "--preset=paper", status=2).output
    )
    cli("train", "mux", *options, "--continue-from", "mux", "--keep-anyway")
    tuned, bundled = (load_checkpoint(path) for path in (tmp_path / "m.pt", model_path("mux", ".pt")))
    torch.testing.assert_close(*(dict(each.network.named_parameters()) for each in (tuned, bundled)), atol=1e-6, rtol=0)
    assert tuned.network.geometry == small and tuned.provenance["continued_from"]["data"] == bundled.provenance["data"]
    frame, truth = map(torch.tensor, open_dataset(small_data, small)[11])
    outputs = tuned.network(frame[None])
    within = ((outputs["sos"] - truth).abs() <= outputs["uncertainty_m_s"])[0, truth < 1750]
    assert 0.8 < within.float().mean() < 0.97


def test_the_paper_preset_refuses_frames_that_lack_its_band(cli, tmp_path):
    cli("simulate", "usct", "--output", tmp_path, "--geometry", SMALL_TOML, "--count", 2, "--compact")
    options = "--data", tmp_path, "--output", tmp_path / "m.pt", "--preset", "paper"
    assert "without --compact" in cli("train", "mux", *options, status=2).output


def test_muon_moves_every_direction_of_a_layer_alike():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(size, 16)))[0] for size in (16, 72))
    layer = torch.nn.Parameter(torch.zeros(16, 8, 3, 3))
    layer.grad = torch.tensor(left * np.geomspace(1, 0.02, 16) @ right.T).float().reshape(layer.shape)
    Muon([layer], 1.0, 0.0).step()
    along = -left.T @ layer.detach().flatten(1).numpy() @ right / (0.2 * 72**0.5)
    np.testing.assert_allclose(along, np.eye(16), atol=0.35)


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
