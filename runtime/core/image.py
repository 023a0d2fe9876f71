"""A model-independent result image: the source of pictures, DICOM, NIfTI, movies, OpenIGTLink and the console."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.display import Display
from usct_edge.runtime.core.grid import Grid

SHADES = 253  # colour levels, which leaves three entries of a 256-colour palette free

_display = lru_cache(maxsize=4)(Display)


class Scale(NamedTuple):
    """The quantity that an image shows, with its unit, display window (`low` to `high`) and colour map."""

    name: str
    unit: str
    low: float
    high: float
    colours: bytes  # SHADES RGB triples, and optionally one more for values above `high`
    reach: tuple[float, float]  # the range over which the console's display window may be moved
    step: float  # the quantisation step where values are stored in 16 bits
    is_bmode: bool = False  # DICOM has a class of its own for B-mode.


class Plane(NamedTuple):
    """Values on evenly spaced rows and columns, with depth downwards and x to the right."""

    values: NDArray[np.float32]
    spacing_mm: tuple[float, float] | None  # between rows, then between columns; None where it is not known
    origin_mm: tuple[float, float] = 0, 0  # (z, x) of the first pixel's centre

    def affine(self) -> NDArray[np.float64]:
        """Return the (4, 4) matrix from (column, row, 0, 1) to a viewer's RAS coordinates in mm.

        The image's x and z both change sign in RAS. An unknown spacing counts as 1.
        """
        matrix = np.diag([*(self.spacing_mm or (1.0, 1.0))[::-1], 1.0, 1.0])
        matrix[:2, 3] = self.origin_mm[::-1]
        return np.diag([-1, -1, 1, 1]) @ matrix


@dataclass(frozen=True)
class Image:
    """A 2-D image with its grid, its scale and an optional uncertainty."""

    values: NDArray[np.float32]  # (rows, columns), in the scale's unit
    grid: Grid | None
    scale: Scale
    title: str = ""
    sharp: bool = False  # Enlarge without interpolation; see `Display`.
    uncertainty: "Image | None" = None  # of each value, on the same grid
    guess_above: float = math.inf  # A pixel with a higher uncertainty is marked as a guess.

    @property
    def guesses(self) -> "Image | None":
        """A mask image that is 1 where the uncertainty exceeds `guess_above`, else 0. None with no uncertainty."""
        if self.uncertainty is None:
            return None
        return replace(self, values=(self.uncertainty.values > self.guess_above).astype(np.float32), uncertainty=None)

    @property
    def guess_legend(self) -> str:
        """The legend for the hatching of uncertain pixels, or an empty string if there is no uncertainty."""
        return "" if self.uncertainty is None else f"Hatched: unsure by over {self.guess_above:g} {self.scale.unit}"

    @property
    def display(self) -> Display:
        """The cached resampler for this image's grid and shape."""
        return _display(self.grid, self.values.shape, self.sharp)

    def plane(self) -> Plane:
        """Return the image on evenly spaced pixels. A sector or an uneven grid is resampled as for display."""
        if self.grid is None or min(self.values.shape) < 2:
            return Plane(self.values, None)
        if steps_m := self.grid.even_steps_m():
            down, across = (1e3 * step for step in steps_m)
            values = self.values[:: 1 if down > 0 else -1, :: 1 if across > 0 else -1]
            return Plane(values, (abs(down), abs(across)), (1e3 * min(self.grid.rows_m), 1e3 * min(self.grid.columns)))
        axes = self.display.down, self.display.across
        down, across = ((axis.end - axis.start) / axis.pixels for axis in axes)
        origin_mm = axes[0].start + down / 2, axes[1].start + across / 2
        return Plane(self.display(self.values, self.scale.low), (down, across), origin_mm)
