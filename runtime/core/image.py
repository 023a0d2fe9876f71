"""What any model's result looks like. Pictures, DICOM, NIfTI, movies, OpenIGTLink and the console all start here."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.display import Display
from usct_edge.runtime.core.grid import Grid

SHADES = 253  # which leaves a picture's palette three more entries

_display = lru_cache(maxsize=4)(Display)


class Scale(NamedTuple):
    name: str
    unit: str
    low: float
    high: float
    colours: bytes  # SHADES of red, green and blue, or with one more for anything above `high`
    reach: tuple[float, float]  # over which the console's window may be moved
    step: float  # the resolution of its values where they are stored in 16 bits
    is_bmode: bool = False  # DICOM has a class of its own for B-mode.


class Plane(NamedTuple):
    """Values on evenly spaced rows and columns, with depth downwards and x to the right."""

    values: NDArray[np.float32]
    spacing_mm: tuple[float, float] | None  # between rows, then between columns; None where it is not known
    origin_mm: tuple[float, float] = 0, 0  # (z, x) of the first pixel's centre

    def affine(self) -> NDArray[np.float64]:
        """From (column, row, 0, 1) to a viewer's RAS, in which x and z point backwards. Unknown spacing counts as 1."""
        matrix = np.diag([*(self.spacing_mm or (1.0, 1.0))[::-1], 1.0, 1.0])
        matrix[:2, 3] = self.origin_mm[::-1]
        return np.diag([-1, -1, 1, 1]) @ matrix


@dataclass(frozen=True)
class Image:
    values: NDArray[np.float32]  # (rows, columns), in the scale's unit
    grid: Grid | None
    scale: Scale
    title: str = ""
    sharp: bool = False  # as for `Display`
    uncertainty: "Image | None" = None  # of each value, on the same grid
    guess_above: float = math.inf  # the uncertainty over which a value is shown as a guess

    @property
    def guesses(self) -> "Image | None":
        """The same image with a value of 1 where it is a guess and 0 elsewhere, if it has an uncertainty."""
        if self.uncertainty is None:
            return None
        return replace(self, values=(self.uncertainty.values > self.guess_above).astype(np.float32), uncertainty=None)

    @property
    def guess_legend(self) -> str:
        return "" if self.uncertainty is None else f"Hatched: unsure by over {self.guess_above:g} {self.scale.unit}"

    @property
    def display(self) -> Display:
        return _display(self.grid, self.values.shape, self.sharp)

    def plane(self) -> Plane:
        """The image's own pixels if they are evenly spaced, and else those of its display."""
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
