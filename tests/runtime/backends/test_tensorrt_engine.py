"""The TensorRT engine's own logic, driven through the doubles."""

import gc
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import doubles
from usct_edge.runtime import UsctError, load
from usct_edge.runtime.core import gpu

pytestmark = pytest.mark.parametrize("checkpoint", ["edge"], indirect=True)
bindings = pytest.mark.parametrize("binding", ["cuda-bindings", "pycuda"])


@pytest.fixture
def device(monkeypatch):
    return doubles.install(monkeypatch)


@pytest.fixture
def plan(device, cli, onnx_file, tmp_path):
    cli("export", "tensorrt", onnx_file, "--output", tmp_path / "mux.plan")
    device.calls.clear()
    return tmp_path / "mux.plan"


@bindings
def test_frames_allocate_nothing_and_replay_a_graph_where_there_is_one(device, plan, small_frame, binding):
    with load(plan, binding=binding) as engine:
        device.calls.clear()
        for _ in range(3):
            engine(small_frame)
        assert device.calls["allocate"] == 0 and device.calls["synchronize"] == 3
        assert (device.calls["launch"], device.calls["execute"]) == ((3, 0) if binding == "cuda-bindings" else (0, 3))
    assert device.leaks == []


@bindings
def test_a_forgotten_engine_is_released(device, plan, binding):
    load(plan, binding=binding)
    gc.collect()
    assert device.leaks == []


@bindings
@pytest.mark.parametrize(
    "failing",
    [
        *((name, 1) for name in ("create_stream", "deserialize", "create_context", "copy", "execute", "synchronize")),
        ("allocate", 1),
        ("allocate", 4),
        ("bind", 3),
    ],
)
def test_any_failed_call_is_reported_and_leaks_nothing(device, plan, binding, failing):
    device.failing = failing
    with pytest.raises(UsctError, match=r"went wrong|CUDA_ERROR|nvidia-smi"):
        load(plan, binding=binding)
    gc.collect()
    assert device.leaks == []


def test_a_plan_that_cannot_be_captured_runs_without_a_graph_and_says_so(device, plan, onnx_file, small_frame, caplog):
    device.failing = "execute", 2
    with load(plan, binding="cuda-bindings") as engine:
        np.testing.assert_allclose(engine(small_frame).sos, load(onnx_file, "cpu")(small_frame).sos, atol=0.01)
    assert "no CUDA graph" in caplog.text and device.calls["launch"] == 0 and device.leaks == []
    device.failing = "execute", device.calls["execute"] + 2  # With no graphs, that call is the self-test.
    with pytest.raises(UsctError, match="went wrong"):
        load(plan, binding="pycuda")


def test_tensorrt_rtx_is_asked_for_its_own_graphs(device, plan, small_frame, monkeypatch):
    real = pytest.importorskip("tensorrt_rtx")
    assert (
        "runtime_config" in real.ICudaEngine.create_execution_context.__doc__ and real.ICudaEngine.create_runtime_config
    )
    settings, engines, given = SimpleNamespace(), doubles.tensorrt.ICudaEngine, []
    plain = engines.create_execution_context
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", doubles.tensorrt)
    monkeypatch.setattr(doubles.tensorrt, "CudaGraphStrategy", real.CudaGraphStrategy, raising=False)
    monkeypatch.setattr(engines, "create_runtime_config", lambda self: settings, raising=False)
    monkeypatch.setattr(engines, "create_execution_context", lambda self, config: given.append(config) or plain(self))
    beside = plan.with_name("mux.plan.json")
    beside.write_text(json.dumps(json.loads(beside.read_text()) | {"tensorrt_package": "tensorrt_rtx"}))
    with load(plan, binding="cuda-bindings") as engine:
        engine(small_frame)
    assert given == [settings] and all(hasattr(real.IRuntimeConfig, name) for name in vars(settings))
    assert settings.cuda_graph_strategy.name == "WHOLE_GRAPH_CAPTURE" and device.calls["launch"] == 0


def test_a_failed_frame_never_returns_the_one_before(device, plan, small_frame):
    with load(plan) as engine:
        engine(small_frame)
        device.failing = "launch", device.calls["launch"] + 1
        with pytest.raises(UsctError, match="cuGraphLaunch failed"):
            engine(small_frame)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpu": {"name": "Orin", "capability": [8, 7]}}, "built for Orin"),
        ({"tensorrt_version": "10.16.1"}, "10.16.1, but 10.3.0 is installed"),
        ({"plan_sha256": "0"}, "damaged, or is not the plan"),
        ({"format_version": 2}, "later release"),
    ],
)
def test_a_foreign_plan_is_refused_before_tensorrt_sees_it(device, plan, change, message):
    beside = plan.with_name("mux.plan.json")
    beside.write_text(json.dumps(json.loads(beside.read_text()) | change))
    with pytest.raises(UsctError, match=message):
        load(plan)
    assert device.calls["deserialize"] == 0


def test_a_plan_needs_its_manifest_and_a_gpu(device, plan, cli, monkeypatch):
    assert "cannot run on the CPU" in cli("run", "--engine", plan, "--device", "cpu", status=2).output
    monkeypatch.setattr(gpu, "find_gpu", lambda: None)
    assert "needs an NVIDIA GPU" in cli("run", "--engine", plan, status=2).output
    plan.with_name("mux.plan.json").unlink()
    assert "has no manifest" in cli("run", "--engine", plan, status=2).output
    assert device.calls["deserialize"] == 0


def test_run_gives_the_onnx_files_maps(plan, onnx_file, cli, small_data, small_frame, tmp_path):
    cli("run", "--engine", plan, "--input", small_data / "data", "--output", tmp_path / "out", "--format", "npy")
    np.testing.assert_allclose(
        np.load(min(tmp_path.glob("out/*.npy"))), load(onnx_file, "cpu")(small_frame).sos, atol=0.01
    )


def test_the_timing_cache_grows_and_a_failed_build_writes_nothing(device, cli, onnx_file, tmp_path):
    build = "export", "tensorrt", onnx_file, "--timing-cache", tmp_path / "cache", "--output"
    for name in ("a.plan", "b.plan"):
        cli(*build, tmp_path / name)
    assert (tmp_path / "cache").read_bytes() == b"timedtimed"
    assert "no tactic fits" in cli(*build, tmp_path / "c.plan", "--workspace-mb", 1, status=2).output
    (tmp_path / "cache").write_bytes(b"another machine's")
    assert "not a timing cache" in cli(*build, tmp_path / "c.plan", status=2).output
    assert not list(tmp_path.glob("*c.plan*"))
