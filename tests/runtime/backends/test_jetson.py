"""What a Jetson needs of a plan: shared and mapped memory, and no ONNX Runtime. The GPU is the double."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from tests.support import doubles
from tests.support.iq_scenes import scene
from usct_edge.runtime import UsctError, load
from usct_edge.runtime.core.manifest import Tensor
from usct_edge.runtime.models.loading import engine_on

FRAME = scene(shape=(48, 56))[0]
bindings = pytest.mark.parametrize("binding", ["cuda-bindings", "pycuda"])


@pytest.fixture(scope="module")
def plan(cli, tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "a2a.plan"
    with pytest.MonkeyPatch.context() as patch:
        doubles.install(patch)
        cli("export", "tensorrt", "a2a", "--output", path, "--largest", "8,128,128")
    return path


def scaled(engine, factor):
    weights = {name: Tensor.of(factor * tensor.values) for name, tensor in engine.manifest.adaptable.items()}
    return engine_on(engine.backend.updated(msgspec.structs.replace(engine.manifest, adaptable=weights, self_test={})))


@bindings
@pytest.mark.parametrize("integrated", [False, True])
def test_six_sets_of_weights_take_the_memory_of_one_and_give_their_own_answers(plan, monkeypatch, binding, integrated):
    factors = 1, 0.9, 0.8, 0.7, 0.6, 0.5
    with load("a2a", "cpu") as reference:
        expected = [scaled(reference, factor)(FRAME).iq for factor in factors]
    device = doubles.install(monkeypatch, integrated)
    engines = [load(plan, binding=binding)]
    of_one = device.bytes_in_use
    engines += [scaled(engines[0], factor) for factor in factors[1:]]
    for number in (0, 3, 3, 5, 1, 0, 4, 2):
        np.testing.assert_allclose(engines[number](FRAME).iq, expected[number], atol=1e-5)
    assert of_one > 8 * 128 * 128 * 8 * 8 and device.bytes_in_use == of_one
    for engine in engines[:-1]:
        engine.close()
    np.testing.assert_allclose(engines[-1](FRAME).iq, expected[-1], atol=1e-5)
    engines[-1].close()
    assert device.leaks == []


def test_a_failed_swap_never_leaves_half_of_each_set_of_weights(plan, monkeypatch):
    device = doubles.install(monkeypatch)
    with load(plan) as first, scaled(first, 0.5) as second:
        before = first(FRAME).iq
        device.failing = "copy", device.calls["copy"] + 3
        with pytest.raises(UsctError, match="cuMemcpyHtoDAsync failed"):
            second(FRAME)
        np.testing.assert_array_equal(first(FRAME).iq, before)


@bindings
def test_an_integrated_gpu_takes_and_gives_frames_with_no_copy(plan, monkeypatch, binding):
    expected = load("a2a", "cpu")(FRAME).iq
    device = doubles.install(monkeypatch, integrated=True)
    with load(plan, binding=binding) as engine:
        device.calls.clear()
        first = engine(FRAME)
        engine(2 * FRAME)
        assert device.calls["copy"] == 0 and sum(map(len, device.memory.values())) < 10_000  # only the weights
    np.testing.assert_allclose(first.iq, expected, atol=1e-5)
    assert device.leaks == [] and device.mapped == {}


# The double computes with ONNX Runtime, so it takes what it needs first, and everything else then finds none.
WITHOUT_ONNX_RUNTIME = """
import sys, pytest
from tests.support import doubles
doubles.install(pytest.MonkeyPatch(), integrated=True)
for name in [name for name in sys.modules if name.startswith("usct_edge.runtime.backends.")]:
    if name.rpartition(".")[2] not in ("cuda", "cuda_bindings", "installs"):
        del sys.modules[name]
sys.modules["onnxruntime"] = None
from usct_edge.runtime.cli import main
main()
"""


def test_serving_a_plan_needs_no_onnx_runtime(plan, tmp_path):
    np.save(tmp_path / "iq.npy", pairs := FRAME[..., None].view("f4").astype("f2"))

    def run(engine, output):
        options = "--input", tmp_path / "iq.npy", "--output", tmp_path / output, "--json"
        command = [sys.executable, "-c", WITHOUT_ONNX_RUNTIME, "run", "--engine", engine, *options]
        return json.loads(subprocess.run(command, capture_output=True, cwd=Path(doubles.__file__).parents[3]).stdout)

    assert run(plan, "out")["ok"] == 1
    np.testing.assert_allclose(np.load(tmp_path / "out/iq_000000.npy"), load("a2a", "cpu")(pairs).iq, atol=1e-5)
    assert "ONNX Runtime cannot be imported" in run("a2a", "other")["error"]
