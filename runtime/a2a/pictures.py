"""B-mode as it is shown: scan-converted to square pixels where the grid is known, and as a PNG."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.a2a.grid import Grid
from usct_edge.runtime.a2a.limits import WIDEST_RANGE_DB
from usct_edge.runtime.pictures import SHADES, Axis, Scale, Surround

SIDE = 512, 2048  # the fewest and the most pixels along a picture's longer side


class Display:
    """Call it with (H, W) in dB. Outside a sector it gives the darkest value."""

    def __init__(self, grid: Grid | None, shape: tuple[int, ...]) -> None:
        self.zoom, self.corners = max(1, SIDE[0] // max(shape)), None
        if grid is None or min(shape) < 2:
            self.down = Axis("row", -0.5, shape[0] - 0.5, shape[0] * self.zoom)
            self.across = Axis("column", -0.5, shape[1] - 0.5, shape[1] * self.zoom)
            return
        x_m, z_m = grid.positions_m()
        pixel_m = max(np.ptp(x_m), np.ptp(z_m)) / np.clip(max(shape), *SIDE)
        self.down, self.across = (
            Axis(f"{name} (mm)", 1e3 * at.min(), 1e3 * at.max(), max(2, round(np.ptp(at) / pixel_m)))
            for name, at in (("z", z_m), ("x", x_m))
        )
        centres_m = (np.linspace(a.start, a.end, 2 * a.pixels + 1)[1::2] / 1e3 for a in (self.across, self.down))
        row, column = grid.indices(*np.meshgrid(*centres_m))
        self.outside = np.isnan(row + column)
        row, column = (np.nan_to_num(at).clip(0, size - 1.001) for at, size in zip((row, column), shape, strict=True))
        first = row.astype(np.intp) * shape[1] + column.astype(np.intp)
        self.corners = first, (row % 1).astype(np.float32), (column % 1).astype(np.float32)

    def __call__(self, bmode: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.corners is None:
            return bmode.repeat(self.zoom, 0).repeat(self.zoom, 1)
        (first, down, across), flat, width = self.corners, bmode.ravel(), bmode.shape[1]
        a, b, c, d = (flat[offset:].take(first) for offset in (0, 1, width, width + 1))
        upper = a + across * (b - a)
        shown = upper + down * (c + across * (d - c) - upper)
        shown[self.outside] = -WIDEST_RANGE_DB
        return shown


def write_png(path: Path, bmode: NDArray[np.float32], grid: Grid | None, dynamic_range_db: float) -> None:
    display, surround = _prepared(grid, bmode.shape, dynamic_range_db)
    # Speckle hardly compresses, and trying takes longer than denoising it.
    surround.write(path, surround.shades(display(bmode)), compress_level=0)


@lru_cache(maxsize=4)
def _prepared(grid: Grid | None, shape: tuple[int, ...], dynamic_range_db: float) -> tuple[Display, Surround]:
    display, greys = Display(grid, shape), np.linspace((0, 0, 0), 255, SHADES).round().astype(np.uint8)
    return display, Surround(display.down, display.across, Scale("dB", -dynamic_range_db, 0, greys))
