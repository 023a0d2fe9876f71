"""Training batches of whole frames."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import tee

import numpy as np
from torch import Tensor

from usct_edge.training.mux.data.batches import Batches
from usct_edge.training.mux.fitting.augmentation import FaultMix, Mirrors, spoiled
from usct_edge.training.mux.simulation.imperfections import Scanner


class FrameFeed:
    """Feeds a network whole frames, which are mirrored and spoiled afresh at every step."""

    def __init__(self, batches: Batches, faults: FaultMix | None) -> None:
        self.batches, self.faults, self.device = batches, faults, batches.device
        self.scanner = Scanner(batches.dataset.geometry, batches.device)

    def __len__(self) -> int:
        return len(self.batches)

    def training_batches(
        self, steps: Iterable[tuple[Sequence[int], np.random.Generator]]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each list of indices, yield float32 frames (batch, path, source, time, receiver) and their maps."""
        geometry, (ahead, steps) = self.scanner.geometry, tee(steps)
        for (frames, maps), (_, rng) in zip(self.batches.take(indices for indices, _ in ahead), steps, strict=True):
            mirrors = Mirrors.drawn(geometry, rng)
            frames = mirrors.of_frames(frames, geometry)
            frames = frames.float() if self.faults is None else spoiled(frames, self.faults, self.scanner, rng)
            yield frames, mirrors.of_maps(maps)
