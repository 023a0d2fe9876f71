"""The denoiser with the beamformer in its graph: in ONNX Runtime, as a plan, lowered, and under updates."""

import json

import numpy as np
import onnx
import pytest

from tests.support import doubles, echoes
from tests.support.iq_scenes import error_db
from tests.support.service import Service
from tests.training.a2a.test_adapter import adapter
from usct_edge.runtime import FrameError, load, open_channels
from usct_edge.runtime.bundled import model_path

GRID = "--grid", "3:14:0.12,-4:4:0.125"


def saved(path, scan, **changes):
    np.savez(path, **scan | changes)
    return path


@pytest.fixture(scope="module")
def exported(cli, tmp_path_factory):
    """A cine of noisy RF, and the engine that was made for it."""
    folder, scan = tmp_path_factory.mktemp("channels"), echoes.tissue()
    cine = scan["channels"] + np.random.default_rng(0).normal(0, scan["channels"].std(), (3, *scan["channels"].shape))
    cli(
        "export",
        "channels",
        "a2a",
        "--like",
        saved(folder / "scan.npz", scan, channels=cine),
        "--output",
        folder / "l.onnx",
        *GRID,
    )
    return folder / "scan.npz", folder / "l.onnx"


def results(cli, engine, source, output, *options):
    cli("run", "--engine", engine, "--input", source, "--output", output, "--format", "npz,png", *options)
    return np.load(max(output.glob("*.npz"))), json.loads((output / "frames.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize("integrated", [False, True])
def test_a_plan_takes_channels_and_gives_the_cpus_result(cli, exported, monkeypatch, tmp_path, integrated):
    path, model = exported
    cine = np.load(path)["channels"]
    cine[..., 5] = 0
    faulty = saved(tmp_path / "faulty.npz", echoes.tissue(), channels=cine * 1e15)
    expected, _ = results(cli, "a2a", faulty, tmp_path / "cpu", *GRID)
    doubles.install(monkeypatch, integrated)
    cli("export", "tensorrt", model, "--output", tmp_path / "l.plan")
    got, line = results(cli, tmp_path / "l.plan", faulty, tmp_path / "plan")
    assert error_db(got["iq"].astype(complex), expected["iq"].astype(complex)) < -60
    assert line["health"]["dead_channels"] == [5] and np.array_equal(got["z_m"], expected["z_m"])
    cli("verify", model_path("a2a", ".pt"), tmp_path / "l.plan", "--input", path)


def test_the_graph_of_iq_with_a_negated_q_equals_pytorch(cli, tmp_path):
    scan = echoes.tissue((0.0,), is_iq=True)
    z_m = np.linspace(14e-3, 3e-3, 70)
    path = saved(
        tmp_path / "scan.npz", scan, channels=scan["channels"].conj(), z_m=z_m, x_m=np.linspace(-4e-3, 4e-3, 50)
    )
    cli("export", "channels", "a2a", "--like", path, "--output", tmp_path / "l.onnx")
    report = json.loads(cli("verify", tmp_path / "l.onnx", model_path("a2a", ".pt"), "--json").stdout)
    assert report["passed"]
    with load(tmp_path / "l.onnx", "cpu") as engine:
        result = engine(scan["channels"].conj())
    assert result.health.channels.q_negated
    assert echoes.position_errors_m(result.iq.mean(0), result.grid).max() < echoes.WAVELENGTH_M / 4


def test_a_wrong_delay_fails_the_self_test(cli, exported, tmp_path):
    model = onnx.load(exported[1])
    (*_, arrivals) = (
        tensor
        for tensor in model.graph.initializer
        if tensor.name.startswith("beamformer/") and tensor.dims == [92 * 65]
    )
    arrivals.raw_data = (np.frombuffer(arrivals.raw_data, "<f4") + np.float32(0.01)).tobytes()
    onnx.save(model, tmp_path / "bad.onnx")
    assert "self-test" in cli("run", "--engine", tmp_path / "bad.onnx", "--input", exported[0], status=2).stderr


def test_another_sequence_and_other_settings_are_refused(cli, exported, tmp_path):
    path, model = exported
    other = saved(tmp_path / "other.npz", echoes.tissue((-0.1, 0, 0.1)))
    assert "transmit delays" in cli("run", "--engine", model, "--input", other, status=2).stderr
    assert "built in" in cli("run", "--engine", model, "--input", path, "--f-number", 2, status=2).stderr
    with (
        load(model, "cpu") as engine,
        open_channels(other) as frames,
        pytest.raises(FrameError, match="transmit delays"),
    ):
        engine(frames[0])
    for source in ("mux", model):
        refused = cli("export", "channels", source, "--like", path, "--output", tmp_path / "x.onnx", status=2)
        assert "not a denoiser of IQ" in refused.stderr


def test_channel_data_is_fitted_scored_and_calibrated_on(cli, exported, tmp_path):
    path, _ = exported
    cli("train", "a2a", "--input", path, "--output", tmp_path / "a.pt", "--keep-anyway", "--frames", 1, *GRID)
    discs = "--disc", "signal=-2,8,0.4", "--disc", "noise=2,6,1"
    scores = json.loads(cli("eval", tmp_path / "a.pt", "--data", path, *discs, *GRID, "--json").stdout)
    assert scores["frames"] == 3 and scores["region_pixels"]["noise"] == pytest.approx(209, abs=8)
    cli("calibrate", "a2a", "--data", path, "--precision", "fp16", "--output", tmp_path / "h.onnx", *GRID)
    cli("export", "channels", tmp_path / "h.onnx", "--like", path, "--output", tmp_path / "l.onnx", *GRID)
    cli("verify", "a2a", tmp_path / "l.onnx", "--input", path)


def test_a_service_with_its_own_beamformer_takes_the_trainers_updates(exported, tmp_path):
    path, model = exported
    with Service(tmp_path, model) as service:
        rounds = adapter(service).rounds(rest_s=0)
        for frame in np.load(path)["channels"]:
            service.client(frame, "P")
            if (done := next(rounds)).outcome != "kept":
                break
        assert done.outcome == "accepted", done.message
        assert service.client(frame, "P")[1]["weights"] == done.weights
