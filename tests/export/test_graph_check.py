"""TensorRT 10.3's rules: everything that we export keeps them, and each catches a violation that is planted."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.support import doubles
from tests.support.iq_scenes import scene
from usct_edge.export import to_onnx
from usct_edge.export.tensorrt import shapes
from usct_edge.export.tensorrt.graph_check import PlanGraph, repair, violations
from usct_edge.export.tensorrt.graph_view import GraphView
from usct_edge.export.tensorrt.rules import RULES
from usct_edge.runtime import load
from usct_edge.runtime.backends.session import open_session
from usct_edge.runtime.backends.tensorrt import read_plan
from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.models.a2a.checks import as_pairs
from usct_edge.runtime.models.registry import manifest_type

SHAPE = 3, 4, 6, 6
CONSTANTS = {
    "w": np.random.default_rng(0).normal(size=(4, 4, 3, 3)).astype("f4"),
    "ends": np.array([0, -1]),
    "first": np.array([0]),
    "one": np.array([1]),
    "two": np.array(2),
    "half": np.float32(0.5),
    "zero": np.int8(0),
    "five": np.int8(5),
    "many": np.array([3840]),
    "flat": np.array([-1]),
    "thirty": np.array([30]),
    "huge": np.array([1 << 16, 1 << 8, 1, 1]),
    "large": np.array([1 << 8, 1 << 8, 1, 1]),
    "double": np.float32([1, 1, 2, 2]),
}
# rule: (a graph that breaks it, one that differs only in that)
PLANTED = {
    "operator": ("y = LpPool<kernel_shape = [2, 2]>(x)", "y = MaxPool<kernel_shape = [2, 2]>(x)"),
    "negative-index": ("y = Gather(x, ends)", "y = Gather(x, first)"),
    "kernel-shape": ("v = Mul(w, half) y = Conv(x, v)", "y = Conv(x, w)"),
    "constant-axes": ("a = Add(one, first) y = ReduceSum(x, a)", "y = ReduceSum(x, one)"),
    "power-types": ("y = Pow(x, two)", "y = Pow(x, half)"),
    "top-k": tuple(f"f = Reshape(x, flat) t = Tile(f, thirty) y, i = TopK(t, {k})" for k in ("many", "thirty")),
    "zero-point": tuple(
        f"q = QuantizeLinear(x, half, {z}) y = DequantizeLinear(q, half, {z})" for z in ("five", "zero")
    ),
    "size": ("y = Tile(x, huge)", "y = Tile(x, large)"),
    "setting": tuple(f'y = Resize<mode = "{mode}">(x, , double)' for mode in ("cubic", "linear")),
    "split-convolution": tuple(
        f"c = {layer} r = Relu(c) a, b = Split<axis = 1, num_outputs = 2>(r) y = Sub(a, b)"
        for layer in ("Conv(x, w)", "Neg(x)")
    ),
}


def tiny(body):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> g (float[N, 4, 6, 6] x) => (y) {{{body}}}'
    )

    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in CONSTANTS.items())
    return model


def broken_rules(model):
    return {violation.rule.name for violation in violations(GraphView(model, SHAPE))}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_catches_its_planted_violation_and_any_repair_computes_the_same(rule):
    planted, sound = map(tiny, PLANTED[rule.name])
    assert broken_rules(planted) == {rule.name} and broken_rules(sound) == set() and rule.source
    if rule.repair is None:
        return
    original = open_session(planted.SerializeToString())
    assert len(repair(GraphView(planted, SHAPE))) == 1 and broken_rules(planted) == set()
    for count in (1, 5):
        given = {"x": np.random.default_rng(count).normal(size=(count, *SHAPE[1:])).astype("f4")}
        got = open_session(planted.SerializeToString()).run(None, given)
        np.testing.assert_allclose(got, original.run(None, given), rtol=1e-6, atol=1e-6)


def test_inferred_shapes_are_those_that_onnx_runtime_computes():
    model, frame = onnx.load(model_path("a2a", ".onnx")), as_pairs(scene(5, shape=(37, 70))[0])
    known, names = shapes.infer(model, frame.shape), [name for node in model.graph.node for name in node.output]
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = open_session(model.SerializeToString()).run(names, {"iq": frame})
    assert [known[name].shape for name in names] == [value.shape for value in values]


def keeps_the_rules(path):
    graph = PlanGraph(onnx.load(path), load(path, "cpu").manifest)
    assert graph.violations == []
    assert all(name in graph.view.known for node in graph.model.graph.node for name in node.output)
    return set(graph.repairs_by_rule)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_maps_need_no_repair(onnx_file, reduced, precision):
    assert keeps_the_rules(onnx_file if precision == "fp32" else reduced(onnx_file, precision)[0]) == set()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_denoisers_need_only_the_splits_replaced_that_are_faster_on_a_cpu(denoiser_onnx, reduced, precision):
    path = denoiser_onnx if precision == "fp32" else reduced(denoiser_onnx, precision)[0]
    assert keeps_the_rules(path) <= {"split-convolution"}


def as_release_0_3_0_wrote_it(model):
    """With the last aperture's number taken by a negative index, and no kernel_shape, as from an old onnxscript."""
    (numbers,) = (node.output[0] for node in model.graph.node if node.op_type == "Range")
    (last,) = (node for node in model.graph.node if node.op_type == "ReduceMax" and node.input[0] == numbers)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(-1), "minus_one"))
    last.CopyFrom(onnx.helper.make_node("Gather", [numbers, "minus_one"], last.output))
    for node in model.graph.node:
        if node.op_type == "Conv":
            node.attribute.remove(next(each for each in node.attribute if each.name == "kernel_shape"))
    return model


def test_an_earlier_file_is_repaired_on_its_way_to_a_plan(cli, monkeypatch, tmp_path):
    onnx.save(as_release_0_3_0_wrote_it(onnx.load(model_path("a2a", ".onnx"))), old := tmp_path / "old.onnx")
    graph = json.loads(cli("verify", "a2a", old, "--json").stdout)["candidate"]["tensorrt_graph"]
    assert graph["repaired"] == {"negative-index": 1, "kernel-shape": 3, "split-convolution": 2}
    doubles.install(monkeypatch)
    cli("export", "tensorrt", old, "--output", tmp_path / "a.plan", "--largest", "8,64,64")
    given_to_tensorrt = onnx.load_from_string(read_plan(tmp_path / "a.plan", manifest_type)[0].split(b"\n", 1)[1])
    assert violations(GraphView(given_to_tensorrt, (8, 64, 64, 2))) == []
    frame = scene(3, shape=(50, 41))[0]
    np.testing.assert_allclose(load(tmp_path / "a.plan")(frame).iq, load("a2a", "cpu")(frame).iq, atol=1e-5)


def with_an_unknown_operator(model):
    """A sum of one tensor is that tensor, so the graph still computes the same."""
    last = next(node for node in model.graph.node if "power" in node.output)
    last.output[0] = "before_power"
    model.graph.node.append(onnx.helper.make_node("Sum", ["before_power"], ["power"]))
    return model


def test_export_and_verify_stop_at_a_violation_that_has_no_repair(cli, monkeypatch, tmp_path):
    onnx.save(with_an_unknown_operator(onnx.load(model_path("a2a", ".onnx"))), bad := tmp_path / "bad.onnx")
    report = tmp_path / "report.xml"
    assert "power (Sum) breaks the rule" in cli("verify", "a2a", bad, "--junit", report, status=1).output
    assert 'failures="1"' in report.read_text()
    honest = to_onnx._graph
    monkeypatch.setattr(to_onnx, "_graph", lambda *arguments: with_an_unknown_operator(honest(*arguments)))
    doubles.install(monkeypatch)
    for command in (
        ("onnx", "a2a", "--output", tmp_path / "a.onnx"),
        ("tensorrt", bad, "--output", tmp_path / "a.plan"),
    ):
        assert "docs/operators.md" in cli("export", *command, status=1).output
    assert not list(tmp_path.glob("a.*"))
