"""The random changes that a training frame goes through: mirrors, imperfections and probe faults."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.simulation.faults import Faults, inflict, place
from usct_edge.training.mux.simulation.imperfections import Imperfections, Scanner

FaultMix = Callable[[Geometry, np.random.Generator], Faults]
UPSIDE_DOWN_SHARE = 0.2  # Most scans have the prostate beside the first row, but a model must survive the others.


class Mirrors(NamedTuple):
    sideways: bool
    upside_down: bool

    @classmethod
    def allowed(cls, geometry: Geometry) -> "Mirrors":
        """Return the mirrors that leave the geometry as it is."""
        positions, paths = (geometry.source_x_mm, geometry.receiver_x_mm), geometry.paths
        return cls(
            all(abs(x + x[::-1] - geometry.width_mm).max() < 0.05 * geometry.wavelength_mm for x in positions),
            all(paths[n].start_us == path.start_us for n, path in zip(_opposite(geometry), paths, strict=True)),
        )

    @classmethod
    def drawn(cls, geometry: Geometry, rng: np.random.Generator) -> "Mirrors":
        allowed, (one, other) = cls.allowed(geometry), rng.random(2)
        return cls(allowed.sideways and one < 0.5, allowed.upside_down and other < UPSIDE_DOWN_SHARE)

    def of_maps(self, maps: Tensor) -> Tensor:
        return maps.flip([axis for axis, flipped in ((-1, self.sideways), (-2, self.upside_down)) if flipped])

    def of_frames(self, frames: Tensor, geometry: Geometry) -> Tensor:
        """Return the scans of the mirrored anatomy, (batch, path, source, time, receiver)."""
        frames = frames.flip(2, 4) if self.sideways else frames
        return torch.stack([frames[:, n] for n in _opposite(geometry)], 1) if self.upside_down else frames


def spoiled(frames: Tensor, faults: FaultMix, scanner: Scanner, rng: np.random.Generator) -> Tensor:
    """Return float32 frames (batch, path, source, time, receiver), each with its own imperfections and faults."""
    geometry = scanner.geometry
    frames = torch.stack([scanner(frame.float(), Imperfections.drawn(rng), rng) for frame in frames])
    damage = [place(faults(geometry, rng), geometry, rng) for _ in frames]
    return inflict(frames, damage, geometry, int(rng.integers(2**62)))


def _opposite(geometry: Geometry) -> list[int]:
    """Return for each path the one that it becomes when the probes are exchanged."""
    return [geometry.path_probes.index((1 - fires, 1 - listens)) for fires, listens in geometry.path_probes]
