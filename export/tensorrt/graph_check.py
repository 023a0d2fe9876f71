"""Preparing a model's graph for TensorRT, and checking it against the rules of TensorRT 10.3."""

import copy
from collections import Counter
from typing import NamedTuple

import onnx

from usct_edge.export.criteria.registry import criteria_of
from usct_edge.export.tensorrt.graph_view import GraphView
from usct_edge.export.tensorrt.rules import RULES, Rule
from usct_edge.runtime.backends.graphs import make_inputs
from usct_edge.runtime.core.errors import CheckError
from usct_edge.runtime.core.manifest import Manifest


class Violation(NamedTuple):
    """A node that breaks a rule. The node is identified by its operator and its first output's name."""

    rule: Rule
    operator: str
    output: str

    def __str__(self) -> str:
        return f"{self.output} ({self.operator}) breaks the rule that {self.rule.demand} ({self.rule.source})"


def violations(graph: GraphView) -> list[Violation]:
    """Return every violation of a rule by a node of the graph."""
    nodes = graph.model.graph.node
    return [Violation(rule, n.op_type, n.output[0]) for rule in RULES for n in nodes if rule.is_broken(graph, n)]


def repair(graph: GraphView) -> list[Violation]:
    """Replace in place every node whose violation has a repair, and return the violations that were repaired."""
    nodes = []
    repaired = []
    for node in map(copy.deepcopy, graph.model.graph.node):
        rule = next((rule for rule in RULES if rule.repair and rule.is_broken(graph, node)), None)
        if rule is None or rule.repair is None:
            nodes.append(node)
            continue
        repaired.append(Violation(rule, node.op_type, node.output[0]))
        nodes += rule.repair(graph, node)
    if repaired:
        used = {name for node in nodes for name in node.input}
        constants = [copy.deepcopy(tensor) for tensor in graph.model.graph.initializer if tensor.name in used]
        del graph.model.graph.node[:], graph.model.graph.initializer[:]
        graph.model.graph.node.extend(nodes)
        graph.model.graph.initializer.extend(constants)
    return repaired


class PlanGraph:
    """The graph that TensorRT is given: a repaired copy of the model, with its adaptable weights as inputs."""

    def __init__(self, model: onnx.ModelProto, manifest: Manifest, largest: tuple[int, ...] | None = None) -> None:
        """`largest` is the largest (N, H, W) that a denoiser's plan takes."""
        self.model = copy.deepcopy(model)
        self.shapes = criteria_of(manifest).plan_shapes(largest)
        make_inputs(self.model, manifest.adaptable)
        self.view = GraphView(self.model, self.shapes and self.shapes.largest)
        self.repaired = repair(self.view)
        if self.repaired:
            self.view = GraphView(self.model, self.shapes and self.shapes.largest)
        self.violations = violations(self.view)

    @property
    def repairs_by_rule(self) -> dict[str, int]:
        """The number of repaired nodes, by the rule's name."""
        return dict(Counter(violation.rule.name for violation in self.repaired))

    def require_valid(self) -> "PlanGraph":
        """Return this graph, or raise CheckError if it still breaks a rule after its repairs."""
        if self.violations:
            others = f", and so do {len(self.violations) - 1} more" if len(self.violations) > 1 else ""
            smaller = " Pass a smaller --largest." if self.violations[0].rule.name == "size" and self.shapes else ""
            raise CheckError(
                f"TensorRT 10.3 would not take this graph: {self.violations[0]}{others}. Nothing was written.{smaller}"
            )
        return self
