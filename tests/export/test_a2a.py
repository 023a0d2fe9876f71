from unittest.mock import patch

import msgspec
import numpy as np
import onnx
import pytest

from tests.support import doubles
from tests.support.iq_scenes import scene
from usct_edge.export import to_onnx
from usct_edge.runtime import FrameError, UsctError, load
from usct_edge.runtime.backends.tensorrt import read_plan
from usct_edge.runtime.backends.tensorrt_package import installed_packages
from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.core.gpu import find_gpu
from usct_edge.runtime.core.manifest import sha256
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.models.a2a.engine import TEST_SHAPE
from usct_edge.runtime.models.registry import manifest_type
from usct_edge.training.a2a.models.complex_layers import ComplexConv
from usct_edge.training.a2a.models.edge import EdgeA2A
from usct_edge.training.registry import load_checkpoint, open_checkpoint

edge_only = pytest.mark.parametrize("denoiser_checkpoint", ["edge"], indirect=True)
paper_only = pytest.mark.parametrize("denoiser_checkpoint", ["paper"], indirect=True)


@edge_only
def test_the_bundled_graph_is_what_tracing_gives(cli, denoiser_checkpoint, denoiser_onnx, tmp_path):
    cli("export", "onnx", denoiser_checkpoint, "--retrace", "--output", tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == denoiser_onnx.read_bytes()
    assert load(denoiser_onnx).manifest.stage_cut
    assert load("a2a").manifest.provenance["checkpoint_sha256"] == sha256(model_path("a2a", ".pt").read_bytes())


@paper_only
def test_one_real_convolution_for_each_complex_one_and_no_noise_encoder(denoiser_checkpoint, denoiser_onnx):
    network, graph = load_checkpoint(denoiser_checkpoint).network, onnx.load(denoiser_onnx).graph
    layers = [m for part in (network.anatomy, network.decoder) for m in part.modules() if isinstance(m, ComplexConv)]
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    assert sorted(shapes[node.input[1]] for node in graph.node if node.op_type == "Conv") == sorted(
        (2 * layer.weight.shape[1], 2 * layer.weight.shape[2], *layer.weight.shape[3:]) for layer in layers
    )
    with pytest.raises(FrameError, match="fitted to 4"):
        load(denoiser_onnx)(scene(3)[0])


def test_tensorrt_rtx_builds_a_real_plan(cli, denoiser_onnx, tmp_path):
    if "tensorrt_rtx" not in installed_packages() or find_gpu():
        pytest.skip("a compile check, for TensorRT-RTX with no GPU; test_backends.py builds and runs on a GPU")
    cli("export", "tensorrt", denoiser_onnx, "--output", tmp_path / "a2a.plan", "--package", "tensorrt_rtx")
    content, manifest = read_plan(tmp_path / "a2a.plan", manifest_type)
    assert content[1:4] == b"trt" and manifest.largest_input[1:] == (1024, 1024, 2) and manifest.model.probe == "P4"


@edge_only
def test_swapped_parts_fail_the_self_test(denoiser_onnx, tmp_path):
    model = onnx.load(denoiser_onnx)
    (kernel,) = (tensor for tensor in model.graph.initializer if tensor.name.endswith("kernels.1"))
    kernel.raw_data = onnx.numpy_helper.to_array(kernel).reshape(8, 2, -1)[:, ::-1].tobytes()
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(UsctError, match="failed its self-test"):
        load(tmp_path / "a.onnx")


@pytest.mark.parametrize("apertures", range(2, 9))
def test_the_self_test_sees_both_parts_for_every_number_of_apertures(apertures):
    answer = {"denoised": np.random.default_rng(0).normal(size=(apertures, *TEST_SHAPE[1:], 2)).astype("f4")}
    manifest = msgspec.structs.replace(load("a2a", "cpu").manifest, self_test=selftest.record(answer))
    for signs, passes in (((1, 1), True), ((1, -1), False), ((-1, 1), False)):
        findings = selftest.against_record(manifest, {"denoised": answer["denoised"] * signs})
        assert all(finding.holds for finding in findings) == passes


def test_the_workspace_follows_the_largest_frame(cli, denoiser_onnx, tmp_path):
    if "tensorrt_rtx" not in installed_packages() or find_gpu():
        pytest.skip("a compile check, for TensorRT-RTX with no GPU")
    options = "--output", tmp_path / "a2a.plan", "--package", "tensorrt_rtx", "--largest", "8,2048,2048"
    assert "--workspace-mb" in cli("export", "tensorrt", denoiser_onnx, *options, "--workspace-mb", 64, status=2).output
    cli("export", "tensorrt", denoiser_onnx, *options)
    assert read_plan(tmp_path / "a2a.plan", manifest_type)[1].largest_input[1:] == (2048, 2048, 2)


@edge_only
def test_a_plan_follows_changes_of_shape_up_to_its_largest(cli, denoiser_onnx, tmp_path, monkeypatch):
    device = doubles.install(monkeypatch)
    cli("export", "tensorrt", denoiser_onnx, "--output", tmp_path / "a2a.plan", "--largest", "8,70,90")
    with load(tmp_path / "a2a.plan") as engine, load(denoiser_onnx, "cpu") as reference:
        device.calls.clear()
        for apertures, shape in ((8, (70, 90)), (2, (33, 17)), (2, (33, 17)), (8, (70, 90))):
            frame = scene(apertures, shape=shape)[0]
            np.testing.assert_allclose(engine(frame).iq, reference(frame).iq, atol=1e-5)
        assert device.calls["allocate"] == 0 and device.calls["execute"] == 6 and len(device.graphs) == 2
        with pytest.raises(FrameError, match="larger --largest"):
            engine(scene(shape=(71, 20))[0])
    assert device.leaks == []


def test_a_checkpoint_with_one_flipped_bit_is_refused(cli, tmp_path):
    content = bytearray(model_path("a2a", ".pt").read_bytes())
    content[200_000] ^= 1
    (tmp_path / "a.pt").write_bytes(content)
    assert "damaged" in cli("export", "onnx", tmp_path / "a.pt", "--output", tmp_path / "a.onnx", status=2).output


def test_a_denoiser_with_other_constants_keeps_them_and_is_traced_afresh(tmp_path):
    checkpoint, pairs = load_checkpoint(model_path("a2a", ".pt")), scene(shape=(64, 72))[0][..., None].view("f4")
    checkpoint.network.tuning = checkpoint.network.tuning._replace(least_gain=1.0)
    checkpoint.network.taps.data = EdgeA2A().taps.data  # With no band filter and a gain of 1, nothing is changed.
    checkpoint.save(tmp_path / "a.pt")
    np.testing.assert_allclose(open_checkpoint(tmp_path / "a.pt").run(pairs)["denoised"], pairs, atol=1e-4)
    with patch.object(to_onnx, "trace", side_effect=InterruptedError), pytest.raises(InterruptedError):
        to_onnx.export_onnx(tmp_path / "a.pt", tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("a2a", "--largest", "0,5,5"), "at least 1"),
        (("a2a", "--largest", "1,8000,8000"), "room for 7 sub-apertures"),
        (("mux", "--fixed-weights"), "already fixed"),
        (("mux.pt",), "is none of these"),
        (("a2a", "--timing-cache", "file/cache"), "file is a file"),
    ],
)
def test_a_plan_that_cannot_be_made_is_refused_before_it_is_built(cli, monkeypatch, tmp_path, options, words):
    doubles.install(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setattr("usct_edge.export.tensorrt.build.build", None)
    assert words in cli("export", "tensorrt", *options, "--output", "a.plan", status=2).output
