"""One contract for every back end. Those that need a GPU run by themselves where there is one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import doubles
from tests.support.iq_scenes import scene
from usct_edge.export.equivalence import require_equivalence
from usct_edge.export.tensorrt.build import export_plan
from usct_edge.runtime import FrameError, UsctError, load
from usct_edge.runtime.backends import bindings
from usct_edge.runtime.backends.tensorrt_package import installed_packages
from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.core.gpu import find_gpu
from usct_edge.runtime.engines.selftest import findings
from usct_edge.runtime.models.a2a.checks import as_pairs
from usct_edge.training.registry import open_checkpoint

BACK_ENDS = [
    "onnx cpu",
    "double cuda-bindings",
    "double pycuda",
    pytest.param("onnx cuda", marks=pytest.mark.gpu, id="onnx_cuda"),
    pytest.param("tensorrt cuda-bindings", marks=pytest.mark.gpu),
    pytest.param("tensorrt pycuda", marks=pytest.mark.gpu),
]


def mismatches(reference, engine, frame):
    found = findings(reference.run(frame), engine.outputs(frame), engine.manifest.outputs)
    return [str(finding) for finding in found if not finding.holds]


@pytest.fixture(scope="module", params=BACK_ENDS)
def open_engine(request, needs, tmp_path_factory):
    """Loads an ONNX file on one back end, by way of a plan where that is TensorRT."""
    kind, how = request.param.split()
    plans = {}

    def from_plan(model):
        if model not in plans:
            plan = tmp_path_factory.mktemp("plan") / "mux.plan"
            export_plan(model, plan)
            plans[model] = plan
        return load(plans[model], binding=how)

    if kind == "tensorrt" or how == "cuda":
        needs(find_gpu(), "no NVIDIA GPU")
    if kind == "tensorrt":
        needs(installed_packages(), "TensorRT is not installed")
        needs(how in bindings.installed_bindings(), f"{how} is not installed")
    with pytest.MonkeyPatch.context() as patch:
        if kind == "double":
            doubles.install(patch)
        yield (lambda model: load(model, how)) if kind == "onnx" else from_plan


@pytest.fixture
def opened(open_engine, onnx_file):
    with open_engine(onnx_file) as engine:
        yield engine


def test_outputs_match_pytorch(opened, checkpoint, small_frame):
    reference = open_checkpoint(checkpoint)
    assert not mismatches(reference, opened, small_frame)
    assert require_equivalence(reference.run, opened.outputs, opened.manifest).largest < 1


def test_the_bundled_model_matches_pytorch(open_engine, sample):
    reference = open_checkpoint(model_path("mux", ".pt"))
    with open_engine(model_path("mux", ".onnx")) as engine:
        assert not mismatches(reference, engine, sample[0])


def test_a_result_outlives_later_frames_and_the_engine(opened, small_frame):
    first = opened(small_frame)
    kept = first.sos.copy()
    assert abs(opened(small_frame[:, ::-1, :, ::-1]).sos - kept).max() > 0.01
    np.testing.assert_allclose(opened(small_frame).sos, kept, atol=0.01)
    opened.close()
    np.testing.assert_array_equal(first.sos, kept)
    with pytest.raises(UsctError, match="closed"):
        opened(small_frame)


def test_one_bad_sample_is_seen_and_leaves_no_trace(opened, small_frame):
    before = opened(small_frame).sos
    for value, where in ((np.nan, (0, 0, 0, 0)), (np.inf, (3, 4, 199, 40)), (-np.inf, (1, 2, 77, 13))):
        frame = small_frame.copy()
        frame[where] = value
        with pytest.raises(FrameError, match="NaN or infinite"):
            opened(frame)
    np.testing.assert_allclose(opened(small_frame).sos, before, atol=0.01)


def test_threads_each_get_their_own_answer(opened, small_frame):
    frames = [small_frame, small_frame[:, ::-1, :, ::-1]] * 4
    expected = [opened(frame).sos for frame in frames[:2]] * 4
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose([result.sos for result in pool.map(opened, frames)], expected, atol=0.01)


def test_a_denoiser_matches_pytorch_at_any_shape(open_engine, denoiser_checkpoint, denoiser_onnx):
    reference = open_checkpoint(denoiser_checkpoint)
    with open_engine(denoiser_onnx) as engine:
        assert require_equivalence(reference.run, engine.outputs, engine.manifest).largest < 0.2
        for apertures, shape in ((2, (128, 144)), (5, (67, 31)), (8, (20, 21))):
            frame = as_pairs(scene(engine.manifest.apertures or apertures, shape=shape)[0])
            assert not mismatches(reference, engine, frame)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_reduced_precision_keeps_its_budget(open_engine, reduced, precision):
    model, reference = reduced("a2a", precision)[0], open_checkpoint(model_path("a2a", ".pt"))
    with open_engine(model) as engine:
        assert require_equivalence(reference.run, engine.outputs, engine.manifest).largest > 0
