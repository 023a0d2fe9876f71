"""Resampling of an image for display: square pixels, with scan conversion for a sector grid."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid

SIDE_RANGE = 512, 2048  # the fewest and the most pixels along a picture's longer side
SHARP_SIDE = 800  # the approximate pixel count along the longer side of a `sharp` picture


class Axis(NamedTuple):
    """One axis of a displayed image: its label, the coordinates of its two edges, and its length in pixels."""

    label: str
    start: float  # at the top or left edge of the picture
    end: float
    pixels: int

    def ticks(self, apart: int = 50) -> list[tuple[float, str]]:
        """Return the pixel position and label of each tick. Ticks are round values at least `apart` pixels apart."""
        low, high = sorted((self.start, self.end))
        step = next(
            n * 10.0**e for e in range(-6, 12) for n in (1, 2, 5) if n * 10.0**e * self.pixels > apart * (high - low)
        )
        values = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
        return [((value - self.start) / (self.end - self.start) * (self.pixels - 1), f"{value:g}") for value in values]


class Display:
    """A resampler from a grid of `shape` (H, W) to square display pixels, by bilinear interpolation.

    A `sharp` grid already has square pixels. It is enlarged by a whole factor, so that no value is interpolated. An
    image with no grid is enlarged in the same way.
    """

    def __init__(self, grid: Grid | None, shape: tuple[int, ...], sharp: bool = False) -> None:
        self.zoom = max(1, round(SHARP_SIDE / max(shape)) if sharp else SIDE_RANGE[0] // max(shape))
        self.corners = None
        if grid is None or min(shape) < 2:
            self.down = Axis("row", -0.5, shape[0] - 0.5, shape[0] * self.zoom)
            self.across = Axis("column", -0.5, shape[1] - 0.5, shape[1] * self.zoom)
            return
        x_m, z_m = grid.positions_m()
        pixel_m = max(np.ptp(x_m), np.ptp(z_m)) / np.clip(max(shape), *SIDE_RANGE)
        edge_m = np.ptp(z_m) / (shape[0] - 1) / 2 if sharp else 0
        self.down, self.across = (
            Axis(
                f"{name} (mm)",
                float(1e3 * (coordinates.min() - edge_m)),
                float(1e3 * (coordinates.max() + edge_m)),
                size * self.zoom if sharp else max(2, round(np.ptp(coordinates) / pixel_m)),
            )
            for name, coordinates, size in zip("zx", (z_m, x_m), shape, strict=True)
        )
        if sharp:
            return
        centres_m = (
            np.linspace(axis.start, axis.end, 2 * axis.pixels + 1)[1::2] / 1e3 for axis in (self.across, self.down)
        )
        row, column = grid.indices(*np.meshgrid(*centres_m))
        self.outside = np.isnan(row + column)
        row, column = (
            np.nan_to_num(coordinates).clip(0, size - 1.001)
            for coordinates, size in zip((row, column), shape, strict=True)
        )
        top_left = row.astype(np.intp) * shape[1] + column.astype(np.intp)
        self.corners = top_left, (row % 1).astype(np.float32), (column % 1).astype(np.float32)

    def __call__(self, values: NDArray[np.float32], outside: float) -> NDArray[np.float32]:
        """Return (H, W) `values` resampled to (down.pixels, across.pixels). Pixels off the grid get `outside`."""
        if self.corners is None:
            return values if self.zoom == 1 else values.repeat(self.zoom, 1).repeat(self.zoom, 0)
        (top_left, down, across) = self.corners
        flat = values.ravel()
        width = values.shape[1]
        a, b, c, d = (flat[offset:].take(top_left) for offset in (0, 1, width, width + 1))
        upper = a + across * (b - a)
        shown = upper + down * (c + across * (d - c) - upper)
        shown[self.outside] = outside
        return shown
