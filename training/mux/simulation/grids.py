"""Code that both solvers share: resampling the medium to a solver's grid, and band-limiting the pulse for it."""

import math
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.models.mux.geometry import Geometry

FINE = 3  # OpenPros defines its medium as the map upsampled bilinearly by this factor.
FAST_BAND = 1.15  # On the coarsest grid, the pulse is halved at this multiple of its centre frequency.

Frequencies = TypeVar("Frequencies", Tensor, NDArray[np.float64])


def cells_per_pixel(geometry: Geometry) -> int:
    """Return the smallest number of cells per pixel that gives about four cells per wavelength."""
    return math.ceil(3.9 * geometry.pixel_mm / geometry.wavelength_mm)


def pulse_taper(frequency: Frequencies, halved_at: float) -> Frequencies:
    """Return a low-pass gain. Frequencies that the grid cannot carry would ring through the whole record."""
    return 0.5 ** ((frequency / halved_at) ** 8)


def upsample(sos: Tensor, factor: float) -> Tensor:
    """Upsample a (rows, columns) map bilinearly by `factor`."""
    return F.interpolate(sos[None, None], scale_factor=factor, mode="bilinear")[0, 0]


def band_limit(sos: Tensor, cells: float, margin: tuple[int, int] = (0, 0)) -> Tensor:
    """Return the fine medium in m/s, low-pass filtered onto a grid with `cells` cells per pixel.

    `margin` is the number of cells to add at each end of the two axes.
    """
    # Scattering is linear in squared slowness, so that is what the grid must keep within its band.
    slowness2 = upsample(sos, FINE) ** -2
    down, across = (_lanczos(pixels, cells, m).to(sos.device) for pixels, m in zip(sos.shape, margin, strict=True))
    return (down @ slowness2 @ across.T).clamp(min=float(1.02 * sos.max()) ** -2) ** -0.5


@lru_cache(maxsize=8)
def _lanczos(pixels: int, cells: float, margin: int) -> Tensor:
    """Return (solver cell, fine cell) weights, with the edge values continued outwards as the absorber does."""
    solver = (torch.arange(math.ceil((pixels - 1) * cells) + 1 + 2 * margin) - margin) / cells
    fine = torch.arange(-8 * FINE, (pixels + 8) * FINE)
    apart = (solver[:, None] - (fine - FINE // 2) / FINE) * min(cells, FINE)
    weights = torch.sinc(apart) * torch.sinc(apart / 4) * (apart.abs() < 4)
    weights = torch.zeros(len(solver), pixels * FINE).index_add_(1, fine.clamp(0, pixels * FINE - 1), weights)
    return weights / weights.sum(1, keepdim=True)
