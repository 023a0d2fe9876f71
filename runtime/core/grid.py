"""Where a frame's pixels lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FARTHEST_M = 1
EVEN_WITHIN = 0.05  # pixels


@dataclass(frozen=True)
class Grid:
    """Rows at depths z and columns at x. In a sector, rows at ranges from the apex and columns at angles from z."""

    rows_m: tuple[float, ...]
    columns: tuple[float, ...]  # m, or rad in a sector
    apex_m: tuple[float, float] | None = None  # (x, z) of a sector

    @classmethod
    def of(cls, rows_m: NDArray[Any], columns: NDArray[Any], apex_m: tuple[float, float] | None = None) -> "Grid":
        for axis in (rows_m, columns):
            steps = np.diff(np.ravel(axis).astype(float))
            if not np.isfinite(axis).all() or not ((steps > 0).all() or (steps < 0).all()):
                raise ValueError("the positions along an axis of its grid neither rise nor fall steadily")
        if abs(rows_m).max() > FARTHEST_M or abs(columns).max() > (FARTHEST_M if apex_m is None else np.pi):
            raise ValueError(
                f"its grid reaches past {FARTHEST_M} m or half a turn, so it is not in the unit that it names"
            )
        return cls(tuple(np.ravel(rows_m).tolist()), tuple(np.ravel(columns).tolist()), apex_m)

    @classmethod
    def even(cls, shape: tuple[int, ...], spacing_mm: tuple[float, float]) -> "Grid":
        """With its first pixel at 0. The spacing is between rows, then between columns."""
        rows_m, columns_m = (np.arange(size) * step / 1e3 for size, step in zip(shape, spacing_mm, strict=True))
        return cls(tuple(rows_m.tolist()), tuple(columns_m.tolist()))

    def even_steps_m(self) -> list[float] | None:
        """From row to row and column to column, with their signs. None for a sector, or an uneven grid."""
        axes = self.rows_m, self.columns
        steps = [(axis[-1] - axis[0]) / (len(axis) - 1) for axis in axes]
        off = (np.ptp(np.divide(axis, step) - np.arange(len(axis))) for axis, step in zip(axes, steps, strict=True))
        return steps if self.apex_m is None and max(off) < EVEN_WITHIN else None

    def as_arrays(self) -> dict[str, Any]:
        """Under the names by which a file's grid is recognised."""
        if self.apex_m is None:
            return {"z_m": np.array(self.rows_m), "x_m": np.array(self.columns)}
        return {"range_m": np.array(self.rows_m), "angle_rad": np.array(self.columns), "apex_m": np.array(self.apex_m)}

    def positions_m(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each pixel's x and z, both (H, W)."""
        columns, rows = np.meshgrid(self.columns, self.rows_m)
        if self.apex_m is None:
            return columns, rows
        return self.apex_m[0] + rows * np.sin(columns), self.apex_m[1] + rows * np.cos(columns)

    def indices(self, x_m: NDArray[np.float64], z_m: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        """The fractional row and column at each position, or NaN outside the grid."""
        if self.apex_m is not None:
            x_m, z_m = x_m - self.apex_m[0], z_m - self.apex_m[1]
            x_m, z_m = np.arctan2(x_m, z_m), np.hypot(x_m, z_m)
        return [
            np.interp(wanted, np.sort(axis), np.argsort(axis), np.nan, np.nan)
            for wanted, axis in ((z_m, self.rows_m), (x_m, self.columns))
        ]
