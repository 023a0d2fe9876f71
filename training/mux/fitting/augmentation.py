"""Augmentation of training frames: mirroring, scanner imperfections and probe faults."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.simulation.faults import Faults, inflict, place
from usct_edge.training.mux.simulation.imperfections import Imperfections, Scanner

FaultMix = Callable[[Geometry, np.random.Generator], Faults]
UPSIDE_DOWN_SHARE = 0.2  # Most scans have the prostate beside the first row, but a model must handle both.


class Mirrors(NamedTuple):
    """The flips to apply to a batch: left to right, and top to bottom, which exchanges the probes."""

    sideways: bool
    upside_down: bool

    @classmethod
    def allowed(cls, geometry: Geometry) -> "Mirrors":
        """Return the flips under which the geometry is symmetric."""
        positions = (geometry.source_x_mm, geometry.receiver_x_mm)
        paths = geometry.paths
        return cls(
            all(abs(x + x[::-1] - geometry.width_mm).max() < 0.05 * geometry.wavelength_mm for x in positions),
            all(paths[n].start_us == path.start_us for n, path in zip(_swapped_paths(geometry), paths, strict=True)),
        )

    @classmethod
    def drawn(cls, geometry: Geometry, rng: np.random.Generator) -> "Mirrors":
        """Draw random flips from those that the geometry allows."""
        allowed = cls.allowed(geometry)
        sideways_draw, upside_down_draw = rng.random(2)
        return cls(
            allowed.sideways and sideways_draw < 0.5, allowed.upside_down and upside_down_draw < UPSIDE_DOWN_SHARE
        )

    def of_maps(self, maps: Tensor) -> Tensor:
        """Return the flipped maps, (..., rows, columns)."""
        return maps.flip([axis for axis, flipped in ((-1, self.sideways), (-2, self.upside_down)) if flipped])

    def of_frames(self, frames: Tensor, geometry: Geometry) -> Tensor:
        """Return the frames that the flipped anatomy would give, (batch, path, source, time, receiver)."""
        frames = frames.flip(2, 4) if self.sideways else frames
        return torch.stack([frames[:, n] for n in _swapped_paths(geometry)], 1) if self.upside_down else frames


def augmented(frames: Tensor, faults: FaultMix, scanner: Scanner, rng: np.random.Generator) -> Tensor:
    """Return float32 frames (batch, path, source, time, receiver), each with its own imperfections and faults."""
    geometry = scanner.geometry
    frames = torch.stack([scanner(frame.float(), Imperfections.drawn(rng), rng) for frame in frames])
    damage = [place(faults(geometry, rng), geometry, rng) for _ in frames]
    return inflict(frames, damage, geometry, int(rng.integers(2**62)))


def _swapped_paths(geometry: Geometry) -> list[int]:
    """Return for each path the one that it becomes when the probes are exchanged."""
    return [geometry.path_probes.index((1 - fires, 1 - listens)) for fires, listens in geometry.path_probes]
