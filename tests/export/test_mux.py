import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from usct_edge.export import to_onnx
from usct_edge.runtime import UsctError, load
from usct_edge.runtime.backends import convert, session
from usct_edge.runtime.backends.tensorrt import read_plan
from usct_edge.runtime.backends.tensorrt_package import installed_packages
from usct_edge.runtime.bundled import FOLDER, model_path
from usct_edge.runtime.core.gpu import find_gpu
from usct_edge.runtime.core.manifest import sha256
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.models.registry import manifest_type
from usct_edge.training.mux.models.checkpoint import MuxCheckpoint
from usct_edge.training.mux.models.paper import PaperMux
from usct_edge.training.registry import load_checkpoint

edge_only = pytest.mark.parametrize("checkpoint", ["edge"], indirect=True)


@edge_only
def test_the_same_checkpoint_gives_the_same_bytes(checkpoint, onnx_file, tmp_path):
    (tmp_path / "copy.pt").write_bytes(checkpoint.read_bytes())
    command = [sys.executable, "-m", "usct_edge.runtime.cli", "export", "onnx", "copy.pt", "--output", "again.onnx"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "7"})
    assert (tmp_path / "again.onnx").read_bytes() == onnx_file.read_bytes()


def test_the_file_is_whole_folded_and_tells_nothing_of_this_machine(onnx_file, small):
    graph = onnx.load(onnx_file, load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    assert not [node.name for node in graph.node if node.op_type != "Constant" and set(node.input) <= constants]
    assert not any(tensor.external_data for tensor in graph.initializer)
    assert b".py" not in b"".join(node.SerializeToString() for node in graph.node)
    assert load(onnx_file).manifest.geometry == small


@edge_only
def test_a_wrong_graph_is_not_written(checkpoint, onnx_file, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(to_onnx, "trace", lambda *arguments: spoiled(onnx.load(onnx_file), "unet.head.bias"))
    assert (
        "sos is off on average by"
        in cli("export", "onnx", checkpoint, "--output", tmp_path / "m.onnx", status=1).output
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("weights", ["unet.head.bias", "unet.level3.0.0.weight", "migration.synthesis"])
def test_the_self_test_catches_changed_weights(tmp_path, weights):
    onnx.save(spoiled(onnx.load(model_path("mux", ".onnx")), weights), tmp_path / "m.onnx")
    with pytest.raises(UsctError, match="failed its self-test"):
        load(tmp_path / "m.onnx")


def spoiled(model, name):
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name.endswith(name))
    values = onnx.numpy_helper.to_array(tensor)
    tensor.raw_data = (values + 0.05 * values.std()).tobytes()
    return model


@pytest.mark.parametrize("preset", ["edge", "paper"])
def test_tensorrt_rtx_builds_a_real_plan_at_full_size(preset, cli, tmp_path):
    if "tensorrt_rtx" not in installed_packages() or find_gpu():
        pytest.skip("a compile check, for TensorRT-RTX with no GPU; test_backends.py builds and runs on a GPU")
    model = model_path("mux", ".onnx")
    if preset == "paper":
        MuxCheckpoint("paper", PaperMux(Geometry()), {}).save(tmp_path / "paper.pt")
        cli("export", "onnx", tmp_path / "paper.pt", "--output", model := tmp_path / "paper.onnx")
    plan = tmp_path / "mux.plan"
    options = "--package", "tensorrt_rtx", "--timing-cache", tmp_path / "cache", "--json"
    assert json.loads(cli("export", "tensorrt", model, "--output", plan, *options).stdout)["gpu"] is None
    content, manifest = read_plan(plan, manifest_type)
    assert content[1:4] == b"trt" and len(content) > model.stat().st_size / 2
    assert manifest.onnx_sha256 == sha256(model.read_bytes()) and manifest.model.preset == preset
    assert "needs an NVIDIA GPU" in cli("run", "--engine", plan, status=2).output
    if preset == "edge":
        cli("export", "tensorrt", model, "--output", plan, "--overwrite", *options)
        (tmp_path / "cache").write_text("the user's notes")
        cli("export", "tensorrt", model, "--output", plan, "--overwrite", *options, status=2)
        assert (tmp_path / "cache").read_text() == "the user's notes"


def test_the_bundled_files_belong_together_and_stay_small(engine):
    assert engine.manifest.provenance["checkpoint_sha256"] == sha256(model_path("mux", ".pt").read_bytes())
    assert sum(path.stat().st_size for path in FOLDER.glob("*.*")) < 18e6


def test_loading_a_checkpoint_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format_version": 1, "weights": Payload()}, tmp_path / "m.pt")
    with pytest.raises(UsctError, match="cannot be read as a usct-edge checkpoint"):
        load_checkpoint(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("widen", [convert.fill, session.widen])
def test_every_half_precision_value_widens_exactly(widen):
    assert [node.op_type for node in onnx.load_from_string(session.WIDEN).graph.node] == ["Cast"]
    values = np.tile(np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256), 17).T
    widen(buffer := np.empty(values.size, "f4"), values)
    np.testing.assert_array_equal(buffer, values.ravel().astype("f4"))
