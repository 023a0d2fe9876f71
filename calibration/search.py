"""Choosing each layer's precision: as low as the budget allows, judged with a GPU's own rounding."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import onnx
from tqdm import tqdm

from usct_edge.calibration.cases import Cases, Named, split
from usct_edge.calibration.lowering import Graph, lowered
from usct_edge.export.criteria.base import Criteria, Frame
from usct_edge.export.verification.divergence import layer_name
from usct_edge.runtime.backends.graphs import rounded
from usct_edge.runtime.backends.onnx import OnnxBackend
from usct_edge.runtime.core.errors import CheckError
from usct_edge.runtime.core.manifest import METADATA_KEY, Budget, Precision
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.engines.selftest import Finding
from usct_edge.runtime.models.registry import manifest_type
from usct_edge.runtime.readers.selection import Selection

MARGIN = 0.7  # of the budget, that calibration may use: other frames and other hardware need the rest
GROUP = 8  # layers
LEAST_INT8_WORK = 0.002  # A layer with a smaller share of the work cannot repay its conversions.


class Layer(NamedTuple):
    name: str
    operator: str
    work: float  # its share of all the layers'
    precision: Precision
    reason: str | None  # why it is no lower


class Choice(NamedTuple):
    """Layers by their outputs' names. One that is in both computes in INT8, with FP16 around it."""

    fp16_layers: set[str]
    int8_layers: set[str]


class Worst(NamedTuple):
    case: str
    finding: Finding

    def __str__(self) -> str:
        return f"on {self.case}, {self.finding}"


@dataclass
class Calibration:
    model: bytes
    layers: list[Layer]
    held_out: list[Worst]  # each finding at its worst
    frames: tuple[int, int]  # calibrated on, and held out
    example: Frame  # one of those, as the user gave it


class Search:
    def __init__(self, source: Path, engine: Engine, criteria: Criteria, precision: Precision, budget: Budget) -> None:
        self.engine, self.criteria, self.budget = engine, criteria, budget
        self.manifest = msgspec.structs.replace(engine.manifest, precision=precision, budget=budget)
        self.graph = Graph(onnx.load(source))
        self.reasons: dict[str, str] = {}

    def run(self, frames: Selection, fp16_around: bool) -> Calibration:
        """Raises CheckError if the budget cannot be met."""
        cases, held_out = split(self.engine, self.criteria, frames)
        self.measure(cases)
        choice, work = self.choose(cases, fp16_around), self._work()
        chosen: dict[str, Precision] = dict.fromkeys(choice.fp16_layers, "fp16")
        chosen |= dict.fromkeys(choice.int8_layers, "int8")
        layers = [
            Layer(
                layer_name(node), node.op_type, round(work[name], 4), chosen.get(name, "fp32"), self.reasons.get(name)
            )
            for name, node in self.graph.layers.items()
        ]
        counts = len(cases.frames), len(held_out.frames)
        made = {
            "from_sha256": self.engine.backend.digest,
            "frames": counts[0],
            "held_out": counts[1],
            "fp16_around": fp16_around,
        }
        model = self.model(choice, self.manifest.provenance | {"calibration": made})
        content = model.SerializeToString(deterministic=True)
        worst = self._worst(model, tqdm(held_out, "Judging", unit="frame", leave=False, disable=None))
        if not worst[0].finding.holds:
            raise CheckError(
                f"The budget held on the calibration frames, but not on those held out: {worst[0]}. Nothing was "
                "written. Calibrate on more frames, and more varied ones."
            )
        return Calibration(content, layers, worst, counts, next(iter(held_out.frames))[1])

    def measure(self, cases: Cases) -> None:
        for _, frame in tqdm(cases, "Measuring ranges", unit="frame", leave=False, disable=None):
            self.graph.ranges.add(frame.reshape(self.engine.backend.shape_for(frame)))

    def choose(self, cases: Cases, fp16_around: bool) -> Choice:
        """Return the layers that can be lowered within the budget, on cases that have been measured."""
        self.reasons = {name: found for name, node in self.graph.layers.items() if (found := self.graph.hazard(node))}
        # Ranges measured with today's weights say nothing of an update's.
        adaptable = self.manifest.adaptable.keys()
        self.reasons |= {name: "takes updates" for name, node in self.graph.layers.items() if adaptable & {*node.input}}
        safe, work = [name for name in self.graph.layers if name not in self.reasons], self._work()
        fp16: set[str] = set()
        if fp16_around:
            fp16 = self._affordable("FP16", safe, lambda chosen: self.model(Choice(chosen, set())), cases)
        if self.manifest.precision != "int8":
            return Choice(fp16, set())
        self.reasons = {name: "too small" for name in safe if work[name] < LEAST_INT8_WORK} | self.reasons
        able = [name for name in safe if name not in self.reasons]
        return Choice(fp16, self._affordable("INT8", able, lambda chosen: self.model(Choice(fp16, chosen)), cases))

    def _work(self) -> dict[str, float]:
        """Return each layer's share of the multiplications."""
        total = sum(map(self.graph.work, self.graph.layers))
        return {name: self.graph.work(name) / total for name in self.graph.layers}

    def _affordable(
        self, label: str, layers: list[str], build: Callable[[set[str]], onnx.ModelProto], cases: Cases
    ) -> set[str]:
        """All the layers, less the fewest of those that cost the most error by themselves."""
        faults: list[Worst] = []

        def fits(chosen: list[str]) -> bool:
            faults.append(self._worst(build(set(chosen)), cases, MARGIN)[0])
            return faults[-1].finding.share <= MARGIN

        if layers and fits(layers):
            return set(layers)
        # Layers are ranked on the first case, and on the one that broke the budget.
        few = [case for n, case in enumerate(cases) if not n or any(case[0] == fault.case for fault in faults)]
        harm: dict[str, float] = {}

        def share(chosen: list[str]) -> float:
            return self._worst(build(set(chosen)), few)[0].finding.share

        # Building a trial costs more than running it, so layers are tried in groups, and a harmless group is not split.
        before, groups = share([]), [layers[n : n + GROUP] for n in range(0, len(layers), GROUP)]
        with tqdm(desc=f"Trying {label}", total=len(layers), unit="layer", leave=False, disable=None) as bar:
            while groups:
                added = share(group := groups.pop()) - before
                if len(group) > 1 and added > (MARGIN - before) * (len(group) / len(layers)) ** 0.5:
                    groups += [group[: len(group) // 2], group[len(group) // 2 :]]
                else:
                    harm |= dict.fromkeys(group, added / len(group))
                    bar.update(len(group))
        ranked = sorted(layers, key=harm.__getitem__)
        count = max(1, sum(before + added <= MARGIN for added in harm.values()))
        if not (layers and fits(ranked[:count])):
            count = bisect.bisect_left(range(1, count), True, key=lambda count: not fits(ranked[:count]))
        if not count:  # The ranking saw few cases, so a layer further down may still fit by itself.
            alone = next(([name] for name in ranked[1:] if fits([name])), [])
            ranked, count = alone + [name for name in ranked if name not in alone], len(alone)
        if not count and label.lower() == self.manifest.precision:
            cause = (
                f"with only the most harmless, {min(faults, key=lambda fault: fault.finding.share)}"
                if faults
                else "each would overflow, underflow or gain nothing"
            )
            raise CheckError(
                f"No layer can be {label} within {MARGIN:.0%} of the budget: {cause}. Nothing was written. Use a "
                "higher precision, or allow more error."
            )
        self.reasons |= dict.fromkeys(ranked[count:], "error")
        return set(ranked[:count])

    def model(self, choice: Choice, provenance: dict[str, Any] | None = None) -> onnx.ModelProto:
        model = lowered(self.graph, choice.int8_layers, choice.fp16_layers)
        manifest = msgspec.structs.replace(self.manifest, provenance=provenance or {})
        onnx.helper.set_model_props(model, {METADATA_KEY: msgspec.json.encode(manifest).decode()})
        return model

    def _worst(self, model: onnx.ModelProto, cases: Named, enough: float = float("inf")) -> list[Worst]:
        """Each finding at its worst, the one that uses most of its limit first. It stops once one passes `enough`.

        The `model` is used up.
        """
        backend = OnnxBackend(Path("the calibrated model"), "cpu", manifest_type, rounded(model).SerializeToString())
        outputs = backend.run(self.engine.test_frame(self.manifest))
        worst = {f.name: Worst("the self-test", f) for f in selftest.against_record(self.manifest, outputs)}
        for name, frame in cases:
            if max(found.finding.share for found in worst.values()) > enough:
                break
            for finding in self.criteria.findings(self.engine.outputs(frame), backend.run(frame), self.budget):
                if finding.name not in worst or finding.share > worst[finding.name].finding.share:
                    worst[finding.name] = Worst(name, finding)
        return sorted(worst.values(), key=lambda found: -found.finding.share)
