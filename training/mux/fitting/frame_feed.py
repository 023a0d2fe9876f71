"""Training batches of whole frames."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import tee

import numpy as np
from torch import Tensor

from usct_edge.training.mux.data.batches import Batches
from usct_edge.training.mux.fitting.augmentation import FaultMix, Mirrors, augmented
from usct_edge.training.mux.simulation.imperfections import Scanner


class FrameFeed:
    """Supplies batches of whole frames, with new random augmentation at every step."""

    def __init__(self, batches: Batches, faults: FaultMix | None) -> None:
        self.batches = batches
        self.dataset = batches.dataset
        self.faults = faults
        self.device = batches.device
        self.scanner = Scanner(batches.dataset.geometry, batches.device)

    def __len__(self) -> int:
        return len(self.batches)

    def training_batches(
        self, steps: Iterable[tuple[Sequence[int], np.random.Generator]]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each list of indices, yield float32 frames (batch, path, source, time, receiver) and their maps."""
        geometry = self.scanner.geometry
        prefetch_steps, steps = tee(steps)
        for (frames, maps), (_, rng) in zip(
            self.batches.take(indices for indices, _ in prefetch_steps), steps, strict=True
        ):
            mirrors = Mirrors.drawn(geometry, rng)
            frames = mirrors.of_frames(frames, geometry)
            frames = frames.float() if self.faults is None else augmented(frames, self.faults, self.scanner, rng)
            yield frames, mirrors.of_maps(maps)
