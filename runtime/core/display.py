"""An image as it is shown: on square pixels, and scan-converted where the grid is a sector."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid

SIDE = 512, 2048  # the fewest and the most pixels along a picture's longer side
SHARP_SIDE = 800


class Axis(NamedTuple):
    label: str
    start: float  # at the top or left edge of the picture
    end: float
    pixels: int

    def ticks(self, apart: int = 50) -> list[tuple[float, str]]:
        """Round values at least `apart` pixels from each other: each one's place, and its text."""
        low, high = sorted((self.start, self.end))
        step = next(
            n * 10.0**e for e in range(-6, 12) for n in (1, 2, 5) if n * 10.0**e * self.pixels > apart * (high - low)
        )
        values = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
        return [((value - self.start) / (self.end - self.start) * (self.pixels - 1), f"{value:g}") for value in values]


class Display:
    """Call it with (H, W). A `sharp` grid has square pixels, which are enlarged whole so that no value is made up."""

    def __init__(self, grid: Grid | None, shape: tuple[int, ...], sharp: bool = False) -> None:
        self.zoom, self.corners = max(1, round(SHARP_SIDE / max(shape)) if sharp else SIDE[0] // max(shape)), None
        if grid is None or min(shape) < 2:
            self.down = Axis("row", -0.5, shape[0] - 0.5, shape[0] * self.zoom)
            self.across = Axis("column", -0.5, shape[1] - 0.5, shape[1] * self.zoom)
            return
        x_m, z_m = grid.positions_m()
        pixel_m = max(np.ptp(x_m), np.ptp(z_m)) / np.clip(max(shape), *SIDE)
        edge_m = np.ptp(z_m) / (shape[0] - 1) / 2 if sharp else 0
        self.down, self.across = (
            Axis(
                f"{name} (mm)",
                float(1e3 * (at.min() - edge_m)),
                float(1e3 * (at.max() + edge_m)),
                size * self.zoom if sharp else max(2, round(np.ptp(at) / pixel_m)),
            )
            for name, at, size in zip("zx", (z_m, x_m), shape, strict=True)
        )
        if sharp:
            return
        centres_m = (np.linspace(a.start, a.end, 2 * a.pixels + 1)[1::2] / 1e3 for a in (self.across, self.down))
        row, column = grid.indices(*np.meshgrid(*centres_m))
        self.outside = np.isnan(row + column)
        row, column = (np.nan_to_num(at).clip(0, size - 1.001) for at, size in zip((row, column), shape, strict=True))
        first = row.astype(np.intp) * shape[1] + column.astype(np.intp)
        self.corners = first, (row % 1).astype(np.float32), (column % 1).astype(np.float32)

    def __call__(self, values: NDArray[np.float32], outside: float) -> NDArray[np.float32]:
        """`outside` is the value of whatever a sector does not cover."""
        if self.corners is None:
            return values if self.zoom == 1 else values.repeat(self.zoom, 1).repeat(self.zoom, 0)
        (first, down, across), flat, width = self.corners, values.ravel(), values.shape[1]
        a, b, c, d = (flat[offset:].take(first) for offset in (0, 1, width, width + 1))
        upper = a + across * (b - a)
        shown = upper + down * (c + across * (d - c) - upper)
        shown[self.outside] = outside
        return shown
