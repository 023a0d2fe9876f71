import json
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support.iq_scenes import scene
from usct_edge.calibration.lowering import Graph, lowered
from usct_edge.export.criteria.a2a.iq import A2ACriteria
from usct_edge.export.criteria.mux import MuxCriteria
from usct_edge.runtime import load
from usct_edge.runtime.backends.graphs import rounded
from usct_edge.runtime.backends.session import open_session
from usct_edge.runtime.backends.tensorrt_package import installed_packages
from usct_edge.runtime.core import timing
from usct_edge.runtime.core.gpu import find_gpu

precisions = pytest.mark.parametrize("precision", ["fp16", "int8"])


def tiny(body, **constants):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> g (float[8, 16] x) => (float[8, 16] y) {{{body}}}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(v), name) for name, v in constants.items())
    return model


def measured(model, *frames):
    graph = Graph(model)
    for frame in frames:
        graph.ranges.add(frame)
    return graph


def run(model, x):
    return open_session(rounded(model).SerializeToString()).run(None, {"x": x})[0]


X, W = np.random.default_rng(0).normal(size=(8, 16)).astype("f4"), np.random.default_rng(1).normal(size=(16, 16))


def test_half_precision_rounds_and_overflows_on_the_cpu_as_numpys_does():
    graph = measured(tiny("a = MatMul(x, w) b = Relu(a) c = Mul(b, k) y = Sqrt(c)", w=W, k=300), X / 10)
    for gain in (1, 100):
        with np.errstate(over="ignore"):
            product = ((gain * X).astype("f2").astype("f4") @ W.astype("f2").astype("f4")).astype("f2")
            expected = np.sqrt((product.clip(0) * np.float16(300)).astype("f4"))
        np.testing.assert_allclose(run(lowered(graph, set(), {"a"}), gain * X), expected, rtol=1e-6)
    assert np.isinf(expected).any()


@pytest.mark.parametrize("around", [set(), {"y"}])
def test_int8_is_symmetric_by_channel_and_agrees_with_onnxs_own_evaluator(around):
    weights = W * np.geomspace(1, 100, 16)
    graph = measured(tiny("y = MatMul(x, w)", w=weights), X)
    model, step, steps = lowered(graph, {"y"}, around), graph.ranges.step("x"), abs(weights).max(0) / 127
    onnx.checker.check_model(model, full_check=True)
    assert 0.7 < 127 * step / abs(X).max() <= 1
    expected = ((X / step).round().clip(-128, 127) * step) @ ((weights / steps).round() * steps)
    answers = [ReferenceEvaluator(model).run(None, {"x": X})[0]] if around else []
    for got in (*answers, run(model, X)):
        assert (abs(got - expected) / expected.std(0)).max() < (0.02 if around else 1e-4)


def test_layers_that_would_overflow_or_underflow_are_found():
    body = "a = MatMul(x, big) b = Div(a, k) c = MatMul(b, w) d = MatMul(c, small) y = Mul(d, k)"
    graph = measured(tiny(body, big=W * 3000, w=W, small=W * 1e-7, k=1e4), X)
    assert [graph.hazard(node) for node in graph.layers.values()] == ["overflow", None, "underflow"]
    assert graph.work("c") == 8 * 16 * 16


def calibrate(cli, model, data, precision, output, *options, status=0):
    return cli(
        "calibrate", model, "--data", data, "--precision", precision, "--output", output, *options, status=status
    )


def compiles(cli, model):
    if "tensorrt_rtx" not in installed_packages() or find_gpu():
        pytest.skip("the budget holds; the compile check is for TensorRT-RTX with no GPU")
    cli("export", "tensorrt", model, "--output", model.with_suffix(".plan"), "--package", "tensorrt_rtx")
    assert model.with_suffix(".plan").read_bytes()[1:4] == b"trt"


@precisions
def test_maps_meet_their_budget_on_other_frames_and_build_a_plan(cli, onnx_file, small_data, reduced, precision):
    model, facts = reduced(onnx_file, precision)
    assert any(layer["precision"] == precision for layer in facts["layers"])
    assert any(layer["reason"] == "overflow" for layer in facts["layers"])  # whatever reads the raw frame
    source, engine = load(onnx_file, "cpu"), load(model, "cpu")
    frame = np.load(sorted(small_data.glob("data/*.npy"))[1]).reshape(source.geometry.frame_shape)
    frame[source.geometry.fires == 1, 2] = 0
    for gain in (1e-9, 1, 1e8):
        expected, got = source(frame * gain), engine(frame * gain)
        assert 0 < abs(got.sos - expected.sos).mean() < 1
        assert got.health.failed_transmitters == expected.health.failed_transmitters == [7]
    compiles(cli, model)


@precisions
def test_iq_meets_its_budget_on_other_frames_and_builds_a_plan(cli, denoiser_onnx, reduced, precision):
    model, facts = reduced(denoiser_onnx, precision)
    assert any(layer["precision"] == precision for layer in facts["layers"])
    frame = scene(snr_db=12, shape=(75, 90), seed=77)[0] * 1e7
    expected, got = (load(path, "cpu", dynamic_range_db=120)(frame) for path in (denoiser_onnx, model))
    error = abs(got.bmode - expected.bmode)
    assert 0 < error.mean() < 0.5 and error[expected.bmode < np.percentile(expected.bmode, 25)].mean() < 0.5
    assert abs(np.angle(got.iq.sum(0) / expected.iq.sum(0))).mean() < 0.05
    compiles(cli, model)


def test_a_budget_that_cannot_be_met_writes_nothing(cli, iq_file, tmp_path):
    refused = calibrate(cli, "a2a", iq_file, "fp16", tmp_path / "a.onnx", "--mean", 1e-9, status=1)
    assert "No layer can be FP16" in refused.output and "dB" in refused.output and not list(tmp_path.iterdir())


def test_held_out_frames_unlike_the_others_are_caught(cli, iq_file, tmp_path, monkeypatch):
    monkeypatch.setattr("usct_edge.calibration.search.MARGIN", np.inf)
    refused = calibrate(cli, "a2a", iq_file, "fp16", tmp_path / "a.onnx", "--mean", 1e-4, status=1)
    assert "not on those held out" in refused.output and not list(tmp_path.iterdir())


def test_mistakes_are_refused_before_any_work(cli, iq_file, reduced, small_data, tmp_path):
    np.save(tmp_path / "one.npy", scene()[0])
    half = reduced("a2a", "fp16")[0]
    for model, data, options, message in (
        ("a2a", tmp_path / "one.npy", (), "at least 2"),
        ("a2a", iq_file, ("--mean", "nan"), "positive number"),
        ("mux", iq_file, ("--phase", 1), "for A2A"),
        ("mux", small_data, (), "this model takes"),
        ("mux.pt", iq_file, (), "export onnx"),
        (half, iq_file, (), "already fp16"),
    ):
        assert message in calibrate(cli, model, data, "int8", tmp_path / "a.onnx", *options, status=2).output
    assert "would be lost" in calibrate(cli, half, iq_file, "int8", half, "--overwrite", status=2).output


def test_memory_does_not_grow_with_the_frames(cli, tmp_path):
    np.save(tmp_path / "iq.npy", [scene(8, shape=(96, 96), seed=n)[0] for n in range(16)])
    peaks = []
    for frames in (4, 16):
        tracemalloc.start()
        calibrate(
            cli,
            "a2a",
            tmp_path / "iq.npy",
            "fp16",
            tmp_path / f"{frames}.onnx",
            "--frames",
            frames,
            "--mean",
            50,
            "--worst",
            50,
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 3 * 8 * 96 * 96 * 8


def test_it_needs_no_pytorch_and_repeats_itself(iq_file, reduced, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from usct_edge.runtime.cli import main; main()"
    options = "--data", iq_file, "--precision", "fp16", "--output", tmp_path / "a.onnx", "--device", "cpu", "--json"
    facts = json.loads(subprocess.check_output([sys.executable, "-c", script, "calibrate", "a2a", *options]))
    assert facts["sha256"] == reduced("a2a", "fp16")[1]["sha256"]


@pytest.mark.parametrize(("result_s", "is_slower"), [(0.001, False), (0.004, True)])
def test_it_says_when_the_result_is_slower(cli, iq_file, tmp_path, monkeypatch, result_s, is_slower):
    def seconds_each(engine, pool, count):
        return [0.002 if engine.manifest.precision == "fp32" else result_s] * count

    monkeypatch.setattr(timing, "seconds_each", seconds_each)
    options = "--data", iq_file, "--precision", "fp16", "--frames", 2, "--mean", 50, "--worst", 50, "--phase", 3
    said = cli("calibrate", "a2a", *options, "--output", tmp_path / "a.onnx").output
    assert f"takes {1e3 * result_s} ms, and took 2.0 ms" in said and ("SLOWER" in said) == is_slower


def test_the_help_states_the_default_budgets(cli):
    """The help cannot import them, as it must load nothing heavy."""
    said, mux, a2a = " ".join(cli("calibrate", "--help").output.split()), MuxCriteria.budget, A2ACriteria.budget
    for default in (
        f"{mux.mean:g} m/s, or {a2a.mean:g} dB",
        f"{mux.worst:g} m/s, or {a2a.worst:g} dB",
        f"{a2a.phase_rad:g} rad",
    ):
        assert f"[default: {default}]" in said
