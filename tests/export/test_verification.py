"""That `verify`, and the self-test, can fail."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support import doubles
from usct_edge.runtime import UsctError, load
from usct_edge.runtime.bundled import SAMPLE, model_path


def change(model, name, how):
    (tensor,) = (tensor for tensor in model.graph.initializer if f"{name}/" in f"{tensor.name}/")
    tensor.raw_data = how(numpy_helper.to_array(tensor).copy()).tobytes()


def one_weight(model):
    def nudge(weights):
        weights[0, 0, 1, 1] += 1
        return weights

    change(model, "anatomy.quarter.0.weight", nudge)


def swapped_parts(model):
    change(model, "kernels.1", lambda kernel: kernel.reshape(8, 2, -1)[:, ::-1])


def dropped_bias(model):
    (node,) = (node for node in model.graph.node if any("unet.head.bias" in name for name in node.input))
    del node.input[2]


def overflow(model):
    """One layer made as strong as FP16's weights can be, and the next as weak: the same function, in FP32."""
    (first,) = (numpy_helper.to_array(t) for t in model.graph.initializer if "anatomy.head.0.weight" in t.name)
    gain = 6e4 / float(abs(first).max())
    for name, factor in (("head.0.weight", gain), ("head.0.bias", gain), ("head.2.weight", 1 / gain)):
        change(
            model,
            f"anatomy.{name}",
            lambda weights, factor=factor: (weights.astype("f4") * factor).astype(weights.dtype),
        )


@pytest.mark.parametrize(
    ("name", "precision", "plant", "layer"),
    [
        ("a2a", "fp32", one_weight, "anatomy.quarter.0"),
        ("a2a", "fp32", swapped_parts, "kernels.1"),
        ("a2a", "fp16", swapped_parts, "kernels.1"),
        ("mux", "fp32", dropped_bias, "unet.head"),
        ("a2a", "fp16", overflow, "anatomy.head.0"),
    ],
)
def test_a_planted_fault_is_caught_located_and_drawn(
    cli, reduced, tmp_path, monkeypatch, name, precision, plant, layer
):
    monkeypatch.chdir(tmp_path)
    model = onnx.load(model_path(name, ".onnx") if precision == "fp32" else reduced(name, precision)[0])
    plant(model)
    onnx.save(model, "bad.onnx")
    facts = json.loads(cli("verify", name, "bad.onnx", "--junit", "r.xml", "--json", status=1).stdout)
    assert facts["first_divergence"]["layer"] == layer and (tmp_path / facts["picture"]).read_bytes()[1:4] == b"PNG"
    failed = [case.get("name") for case in ElementTree.parse("r.xml").iter("testcase") if len(case)]
    assert failed == [case["name"] for case in facts["cases"] if not case["passed"]]
    assert "candidate's self-test" in failed and "clean" in failed and "reference's self-test" not in failed
    with pytest.raises(UsctError, match="failed its self-test"):
        load("bad.onnx")


def test_that_overflow_is_harmless_in_single_precision(cli, tmp_path):
    overflow(model := onnx.load(model_path("a2a", ".onnx")))
    onnx.save(model, tmp_path / "scaled.onnx")
    assert "agree" in cli("verify", "a2a", tmp_path / "scaled.onnx").output


def test_any_two_forms_agree_and_nothing_is_drawn(cli, reduced, iq_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    doubles.install(monkeypatch)
    cli("export", "tensorrt", "a2a", "--output", "a2a.plan", "--largest", "8,128,144")
    checkpoint, half = model_path("a2a", ".pt"), reduced("a2a", "fp16")[0]
    for pair in ((checkpoint, "a2a"), ("a2a.plan", checkpoint), (half, "a2a.plan")):
        assert "very strong" in cli("verify", *pair, "--device", "cpu").output
    facts = json.loads(
        cli("verify", checkpoint, half, "--input", iq_file, "--frames", 2, "--json", "--device", "cpu").stdout
    )
    assert [case["name"] for case in facts["cases"]] == [
        "candidate's self-test",
        "candidate's graph",
        "frame 0 of iq.npy",
        "frame 3 of iq.npy",
    ]
    assert (
        "frame 0 of sample.npz"
        in cli("verify", model_path("mux", ".pt"), "mux", "--input", SAMPLE, "--device", "cpu").output
    )
    assert not list(tmp_path.glob("*.png"))


def test_what_cannot_be_compared_is_no_pass(cli, tmp_path):
    (report := tmp_path / "r.xml").write_text("an earlier pass")
    assert "not one model" in cli("verify", "mux", "a2a", "--junit", report, "--overwrite", status=2).output
    assert not report.exists() and ".xml" in cli("verify", "a2a", "a2a", "--junit", "a2a.onnx", status=2).output
    np.save(tmp_path / "blank.npy", np.zeros((2, 20, 20), complex))
    assert "all zeros" in cli("verify", "a2a", "a2a", "--input", tmp_path / "blank.npy", status=2).output
