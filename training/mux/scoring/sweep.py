"""Scoring a model on a data set, clean and over sweeps of probe faults."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.models.mux import uncertainty
from usct_edge.runtime.models.mux.engine import MuxEngine
from usct_edge.runtime.models.mux.geometry import SOFT_TISSUE_BELOW_M_S, Geometry
from usct_edge.runtime.models.mux.result import RegionSpeed
from usct_edge.runtime.readers.regions import Regions
from usct_edge.training.mux.data.batches import Batches
from usct_edge.training.mux.scoring.lesions import LesionScores, Map
from usct_edge.training.mux.scoring.metrics import Scores, per_map
from usct_edge.training.mux.simulation.faults import CLEAN, Case, Damage, Faults, inflict, place

Predictor = Callable[[Case, Tensor, list[Damage], Tensor], Tensor]  # The last argument is the true maps.
EXAMPLES = 3


@torch.no_grad()
def sweep(
    predict: Predictor, data: Batches, cases: dict[Case, Faults], seed: int = 0, batch: int = 1
) -> dict[Case, Scores]:
    """Return the scores of a predictor in each fault case.

    A frame's faults depend only on the seed and its index, so every model is tested on the same faults.
    """
    geometry = data.dataset.geometry
    rows: dict[Case, list[list[float]]] = defaultdict(list)
    with tqdm(desc="Evaluating", total=len(data), unit="frame", leave=False, disable=None) as bar:
        for number, (frames, maps) in enumerate(data.in_order(batch)):
            first = number * batch
            for case, faults in cases.items():
                rngs = [np.random.default_rng([seed, first + n]) for n in range(len(frames))]
                damage = [place(faults, geometry, rng) for rng in rngs]
                damaged = inflict(frames, damage, geometry, int(rngs[0].integers(2**62)))
                predicted = predict(case, damaged, damage, maps)
                rows[case] += per_map(predicted, maps)
            bar.update(len(frames))
    return {case: Scores.mean(parts) for case, parts in rows.items()}


@dataclass
class Findings:
    """Counts that compare the reported probe health with the injected faults."""

    frames: int = 0
    degraded: int = 0
    rejected: int = 0
    failed_elements: int = 0
    found: int = 0
    wrongly_named: int = 0


class Example(NamedTuple):
    """One frame's true map, predicted map and uncertainty, each (rows, columns) in m/s."""

    truth: Map
    sos: Map
    uncertainty_m_s: Map | None


@dataclass
class Tally:
    """Accumulates one case's probe health, lesion scores, uncertainty coverage and example maps."""

    health: Findings = field(default_factory=Findings)
    lesions: LesionScores = field(default_factory=LesionScores)
    examples: list[Example] = field(default_factory=list)  # the first few
    soft_pixels: int = 0
    covered_pixels: int = 0
    summed_uncertainty_m_s: float = 0.0

    def add(self, example: Example, geometry: Geometry) -> None:
        """Add one frame's lesion scores and uncertainty coverage, and keep its maps if it is among the first few."""
        truth, sos, uncertainty_m_s = example
        self.examples = [*self.examples, example][:EXAMPLES]
        self.lesions.add(sos, truth, geometry)
        if uncertainty_m_s is not None:
            soft = truth < SOFT_TISSUE_BELOW_M_S
            self.soft_pixels += int(soft.sum())
            self.covered_pixels += int((abs(sos - truth) <= uncertainty_m_s)[soft].sum())
            self.summed_uncertainty_m_s += float(uncertainty_m_s[soft].sum())

    def as_json(self) -> dict[str, Any]:
        """Return the health counts, the lesion scores, and the uncertainty's coverage and mean in soft tissue."""
        sums = {"uncertainty_coverage": self.covered_pixels, "mean_uncertainty_m_s": self.summed_uncertainty_m_s}
        means = {name: total / self.soft_pixels if self.soft_pixels else None for name, total in sums.items()}
        return asdict(self.health) | self.lesions.as_json() | means


class EnginePredictor:
    """A `Predictor` that runs the runtime's engine. A rejected frame is counted, and its withheld map is scored."""

    def __init__(self, engine: MuxEngine, regions: Regions | None = None) -> None:
        self.engine = engine
        self.regions = regions or {}
        self.tallies: dict[Case, Tally] = defaultdict(Tally)
        self.measured: list[dict[str, tuple[RegionSpeed, float]]] = []  # each clean frame's regions, and their truth

    def __call__(self, case: Case, frames: Tensor, damage: list[Damage], maps: Tensor) -> Tensor:
        """Return maps (batch, rows, columns) in m/s for the frames, and add them to the case's tally."""
        tally = self.tallies[case]
        geometry = self.engine.geometry
        predicted = []
        for frame, injected, truth in zip(frames.cpu().numpy(), damage, maps.cpu().numpy(), strict=True):
            sos, uncertainty_m_s = self._reconstruct(tally.health, frame, injected)
            tally.add(Example(truth, sos, uncertainty_m_s), geometry)
            predicted.append(sos)
            if case == CLEAN and self.regions:
                self.measured.append(
                    {
                        name: (RegionSpeed.of(mask, sos, uncertainty_m_s, geometry.pixel_mm), float(truth[mask].mean()))
                        for name, mask in self.regions.items()
                    }
                )
        return torch.from_numpy(np.stack(predicted)).to(frames.device)

    def _reconstruct(self, findings: Findings, frame: NDArray[np.float32], damage: Damage) -> tuple[Map, Map | None]:
        """Return the map and the uncertainty of an already damaged frame, even if its health rejects it.

        Its verdict is counted in `findings`, as is how well the elements named as failed match the true `damage`.
        """
        try:
            result = self.engine(frame)
            maps = (result.sos, result.uncertainty_m_s)
            health = result.health
        except FrameError as error:
            if error.health is None:
                raise
            outputs = self.engine.outputs(frame)
            maps = (outputs["sos"], outputs.get(uncertainty.OUTPUT))
            health = error.health
        findings.frames += 1
        findings.degraded += health.verdict == "degraded"
        findings.rejected += health.verdict == "unusable"
        for named, injected in (
            (health.failed_transmitters, damage.failed_transmitters),
            (health.failed_receivers, damage.failed_receivers),
        ):
            findings.failed_elements += len(injected)
            findings.found += len(set(named) & set(injected))
            findings.wrongly_named += len(set(named) - set(injected))
        return maps
