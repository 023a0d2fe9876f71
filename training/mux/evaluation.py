"""Scoring a model on a data set, clean and over sweeps of probe faults."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from usct_edge.runtime.errors import FrameError
from usct_edge.runtime.mux.engine import MuxEngine
from usct_edge.training.mux.batches import Batches
from usct_edge.training.mux.faults import Case, Damage, Faults, inflict, place
from usct_edge.training.mux.metrics import Scores, per_map

Predictor = Callable[[Case, Tensor, list[Damage]], Tensor]
EXAMPLES = 3


@dataclass
class Sweep:
    scores: dict[Case, Scores]
    examples: dict[Case, NDArray[np.float32]]  # the first few frames' maps
    truth: NDArray[np.float32]


@torch.no_grad()
def sweep(predict: Predictor, data: Batches, cases: dict[Case, Faults], seed: int = 0, batch: int = 1) -> Sweep:
    """A frame's faults depend only on the seed and its position, so every model meets the same ones."""
    geometry = data.dataset.geometry
    rows: dict[Case, list[list[float]]] = defaultdict(list)
    examples: dict[Case, list[NDArray[np.float32]]] = defaultdict(list)
    truth = []
    with tqdm(desc="Evaluating", total=len(data), unit="frame", leave=False, disable=None) as bar:
        for number, (frames, maps) in enumerate(data.in_order(batch)):
            first = number * batch
            shown = range(min(len(frames), EXAMPLES - first))
            truth += [maps[n].cpu().numpy() for n in shown]
            for case, faults in cases.items():
                streams = [np.random.default_rng([seed, first + n]) for n in range(len(frames))]
                damage = [place(faults, geometry, rng) for rng in streams]
                predicted = predict(case, inflict(frames, damage, geometry, int(streams[0].integers(2**62))), damage)
                rows[case] += per_map(predicted, maps)
                examples[case] += [predicted[n].cpu().numpy() for n in shown]
            bar.update(len(frames))
    return Sweep(
        {case: Scores.mean(parts) for case, parts in rows.items()},
        {case: np.stack(parts) for case, parts in examples.items()},
        np.stack(truth),
    )


@dataclass
class Findings:
    """Probe health against the faults that were planted."""

    frames: int = 0
    degraded: int = 0
    rejected: int = 0
    failed_elements: int = 0
    found: int = 0
    wrongly_named: int = 0


class EnginePredictor:
    """Maps as the runtime gives them. A frame that it rejects is counted, and scored on the map that was withheld."""

    def __init__(self, engine: MuxEngine) -> None:
        self.engine = engine
        self.findings: dict[Case, Findings] = defaultdict(Findings)

    def __call__(self, case: Case, frames: Tensor, damage: list[Damage]) -> Tensor:
        pairs = zip(frames.cpu().numpy(), damage, strict=True)
        return torch.from_numpy(np.stack([self._map(self.findings[case], *pair) for pair in pairs])).to(frames.device)

    def _map(self, findings: Findings, frame: NDArray[np.float32], damage: Damage) -> NDArray[np.float32]:
        try:
            result = self.engine(frame)
            sos, health = result.sos, result.health
        except FrameError as error:
            if error.health is None:
                raise
            sos, health = self.engine.outputs(frame)["sos"], error.health
        findings.frames += 1
        findings.degraded += health.verdict == "degraded"
        findings.rejected += health.verdict == "unusable"
        for named, planted in (
            (health.failed_transmitters, damage.failed_transmitters),
            (health.failed_receivers, damage.failed_receivers),
        ):
            findings.failed_elements += len(planted)
            findings.found += len(set(named) & set(planted))
            findings.wrongly_named += len(set(named) - set(planted))
        return sos
