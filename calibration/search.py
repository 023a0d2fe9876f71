"""The search for each layer's lowest precision within the error budget, with a GPU's FP16 rounding emulated."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import onnx
from tqdm import tqdm

from usct_edge.calibration.cases import Cases, NamedFrames, split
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

MARGIN = 0.7  # Calibration may use this share of the budget. The rest is for other frames and other hardware.
GROUP = 8  # the number of layers that are first tried together
MIN_INT8_WORK = 0.002  # Below this share of the work, a layer's conversions cost more than INT8 saves.


class Layer(NamedTuple):
    """One layer and its chosen precision, for the report."""

    name: str
    operator: str
    work: float  # its share of the multiplications of all layers
    precision: Precision
    reason: str | None  # why its precision is not lower


class Choice(NamedTuple):
    """The layers to lower, by output name. A layer in both sets computes in INT8, with FP16 inputs and outputs."""

    fp16_layers: set[str]
    int8_layers: set[str]


class WorstCase(NamedTuple):
    """A finding, and the name of the case on which it was worst."""

    case: str
    finding: Finding

    def __str__(self) -> str:
        return f"on {self.case}, {self.finding}"


@dataclass
class Calibration:
    """The result of a search: the serialised ONNX model, and the data for its report."""

    model: bytes
    layers: list[Layer]
    held_out: list[WorstCase]  # the worst held-out case for each kind of finding
    frames: tuple[int, int]  # the numbers of calibration frames and of held-out frames
    example: Frame  # the first held-out frame, as the user gave it


class Search:
    """The search for the layers of an FP32 ONNX model that can be lowered. `engine` runs it as the reference."""

    def __init__(self, source: Path, engine: Engine, criteria: Criteria, precision: Precision, budget: Budget) -> None:
        self.engine = engine
        self.criteria = criteria
        self.budget = budget
        self.manifest = msgspec.structs.replace(engine.manifest, precision=precision, budget=budget)
        self.graph = Graph(onnx.load(source))
        self.reasons: dict[str, str] = {}

    def run(self, frames: Selection, fp16_around: bool) -> Calibration:
        """Calibrate on some of the frames and validate on the rest. Raise CheckError if the budget cannot be met.

        With `fp16_around`, layers are lowered to FP16 first. Without it, all that is not INT8 stays in FP32.
        """
        cases, held_out = split(self.engine, self.criteria, frames)
        self.measure(cases)
        choice = self.choose(cases, fp16_around)
        work = self._work_shares()
        chosen: dict[str, Precision] = dict.fromkeys(choice.fp16_layers, "fp16")
        chosen |= dict.fromkeys(choice.int8_layers, "int8")
        layers = [
            Layer(
                layer_name(node), node.op_type, round(work[name], 4), chosen.get(name, "fp32"), self.reasons.get(name)
            )
            for name, node in self.graph.layers.items()
        ]
        counts = len(cases.frames), len(held_out.frames)
        record = {
            "from_sha256": self.engine.backend.digest,
            "frames": counts[0],
            "held_out": counts[1],
            "fp16_around": fp16_around,
        }
        model = self.model(choice, self.manifest.provenance | {"calibration": record})
        content = model.SerializeToString(deterministic=True)
        worst = self._worst_cases(model, tqdm(held_out, "Judging", unit="frame", leave=False, disable=None))
        if not worst[0].finding.holds:
            raise CheckError(
                f"The budget held on the calibration frames, but not on those held out: {worst[0]}. Nothing was "
                "written. Calibrate on more frames, and more varied ones."
            )
        return Calibration(content, layers, worst, counts, next(iter(held_out.frames))[1])

    def measure(self, cases: Cases) -> None:
        """Record the range of every float tensor over the cases."""
        for _, frame in tqdm(cases, "Measuring ranges", unit="frame", leave=False, disable=None):
            self.graph.ranges.add(frame.reshape(self.engine.backend.shape_for(frame)))

    def choose(self, cases: Cases, fp16_around: bool) -> Choice:
        """Return the layers that can be lowered within the budget. Call `measure` on the cases first."""
        self.reasons = {name: found for name, node in self.graph.layers.items() if (found := self.graph.hazard(node))}
        # Ranges that were measured with the current weights do not hold for updated weights.
        adaptable = self.manifest.adaptable.keys()
        self.reasons |= {name: "takes updates" for name, node in self.graph.layers.items() if adaptable & {*node.input}}
        safe = [name for name in self.graph.layers if name not in self.reasons]
        work = self._work_shares()
        fp16: set[str] = set()
        if fp16_around:
            fp16 = self._layers_within_budget("FP16", safe, lambda chosen: self.model(Choice(chosen, set())), cases)
        if self.manifest.precision != "int8":
            return Choice(fp16, set())
        self.reasons = {name: "too small" for name in safe if work[name] < MIN_INT8_WORK} | self.reasons
        int8_candidates = [name for name in safe if name not in self.reasons]
        return Choice(
            fp16,
            self._layers_within_budget("INT8", int8_candidates, lambda chosen: self.model(Choice(fp16, chosen)), cases),
        )

    def _work_shares(self) -> dict[str, float]:
        """Return each layer's share of the multiplications."""
        total = sum(map(self.graph.work, self.graph.layers))
        return {name: self.graph.work(name) / total for name in self.graph.layers}

    def _layers_within_budget(
        self, label: str, layers: list[str], build: Callable[[set[str]], onnx.ModelProto], cases: Cases
    ) -> set[str]:
        """Return the layers that fit the budget together, after removing those that add the most error on their own."""
        trials: list[WorstCase] = []

        def fits(chosen: list[str]) -> bool:
            trials.append(self._worst_cases(build(set(chosen)), cases, MARGIN)[0])
            return trials[-1].finding.share <= MARGIN

        if layers and fits(layers):
            return set(layers)
        # Layers are ranked on only two cases: the first, and the one that exceeded the budget.
        ranking_cases = [
            case for n, case in enumerate(cases) if not n or any(case[0] == trial.case for trial in trials)
        ]
        added_error: dict[str, float] = {}

        def share(chosen: list[str]) -> float:
            return self._worst_cases(build(set(chosen)), ranking_cases)[0].finding.share

        # Building a trial model costs more than running it, so layers are tried in groups. A group is split only if it
        # adds too much error.
        baseline = share([])
        groups = [layers[n : n + GROUP] for n in range(0, len(layers), GROUP)]
        with tqdm(desc=f"Trying {label}", total=len(layers), unit="layer", leave=False, disable=None) as bar:
            while groups:
                added = share(group := groups.pop()) - baseline
                if len(group) > 1 and added > (MARGIN - baseline) * (len(group) / len(layers)) ** 0.5:
                    groups += [group[: len(group) // 2], group[len(group) // 2 :]]
                else:
                    added_error |= dict.fromkeys(group, added / len(group))
                    bar.update(len(group))
        ranked = sorted(layers, key=added_error.__getitem__)
        count = max(1, sum(baseline + added <= MARGIN for added in added_error.values()))
        if not (layers and fits(ranked[:count])):
            count = bisect.bisect_left(range(1, count), True, key=lambda count: not fits(ranked[:count]))
        if not count:  # The ranking used few cases, so a lower-ranked layer may still fit on its own.
            alone = next(([name] for name in ranked[1:] if fits([name])), [])
            ranked = alone + [name for name in ranked if name not in alone]
            count = len(alone)
        if not count and label.lower() == self.manifest.precision:
            cause = (
                f"with only the most harmless, {min(trials, key=lambda trial: trial.finding.share)}"
                if trials
                else "each would overflow, underflow or gain nothing"
            )
            raise CheckError(
                f"No layer can be {label} within {MARGIN:.0%} of the budget: {cause}. Nothing was written. Use a "
                "higher precision, or allow more error."
            )
        self.reasons |= dict.fromkeys(ranked[count:], "error")
        return set(ranked[:count])

    def model(self, choice: Choice, provenance: dict[str, Any] | None = None) -> onnx.ModelProto:
        """Return the ONNX model with the chosen precisions, and with its manifest in the metadata."""
        model = lowered(self.graph, choice.int8_layers, choice.fp16_layers)
        manifest = msgspec.structs.replace(self.manifest, provenance=provenance or {})
        onnx.helper.set_model_props(model, {METADATA_KEY: msgspec.json.encode(manifest).decode()})
        return model

    def _worst_cases(
        self, model: onnx.ModelProto, cases: NamedFrames, stop_above: float = float("inf")
    ) -> list[WorstCase]:
        """Return the worst case for each kind of finding, sorted so that the largest share of a limit comes first.

        It stops early once a share exceeds `stop_above`. It modifies `model`, which must not be used afterwards.
        """
        backend = OnnxBackend(Path("the calibrated model"), "cpu", manifest_type, rounded(model).SerializeToString())
        outputs = backend.run(self.engine.test_frame(self.manifest))
        worst = {f.name: WorstCase("the self-test", f) for f in selftest.against_record(self.manifest, outputs)}
        for name, frame in cases:
            if max(found.finding.share for found in worst.values()) > stop_above:
                break
            for finding in self.criteria.findings(self.engine.outputs(frame), backend.run(frame), self.budget):
                if finding.name not in worst or finding.share > worst[finding.name].finding.share:
                    worst[finding.name] = WorstCase(name, finding)
        return sorted(worst.values(), key=lambda found: -found.finding.share)
