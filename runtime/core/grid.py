"""The physical positions of a frame's pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FARTHEST_M = 1  # A larger coordinate means that the grid's unit is wrong.
SAME_POSITION_M = 1e-6  # Positions this close are equal. Single precision rounds them by far less.
EVEN_WITHIN = 0.05  # the largest deviation from even spacing that still counts as even, in pixels


@dataclass(frozen=True)
class Grid:
    """The coordinates of an image's rows and columns.

    In a rectangular grid, rows lie at depths z and columns at lateral positions x. In a sector, rows lie at ranges from
    the apex and columns at angles from the z axis.
    """

    rows_m: tuple[float, ...]
    columns: tuple[float, ...]  # m, or rad in a sector
    apex_m: tuple[float, float] | None = None  # (x, z) of a sector

    @classmethod
    def of(cls, rows_m: NDArray[Any], columns: NDArray[Any], apex_m: tuple[float, float] | None = None) -> "Grid":
        """Build a grid from two axes. Raises ValueError if one is not finite and strictly monotonic, or too large."""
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
        """Build an evenly spaced (H, W) grid that starts at 0. `spacing_mm` is (between rows, between columns)."""
        rows_m, columns_m = (np.arange(size) * step / 1e3 for size, step in zip(shape, spacing_mm, strict=True))
        return cls(tuple(rows_m.tolist()), tuple(columns_m.tolist()))

    @classmethod
    def through(cls, x_m: NDArray[np.float64], z_m: NDArray[np.float64]) -> "Grid | None":
        """Return the rectangular or sector grid whose pixels have these (H, W) positions, or None if there is none."""
        if (rectangle := cls(tuple(z_m[:, 0]), tuple(x_m[0]))).has_positions(x_m, z_m):
            return cls.of(np.array(rectangle.rows_m), np.array(rectangle.columns))
        angles = np.arctan2(x_m[-1] - x_m[0], z_m[-1] - z_m[0])
        # The apex is the point that lies on the line of every column.
        normals = np.stack([np.cos(angles), -np.sin(angles)], 1)
        apex_x, apex_z = np.linalg.lstsq(normals, normals[:, 0] * x_m[0] + normals[:, 1] * z_m[0], None)[0].tolist()
        ranges_m = (x_m[:, 0] - apex_x) * np.sin(angles[0]) + (z_m[:, 0] - apex_z) * np.cos(angles[0])
        if cls(tuple(ranges_m), tuple(angles), (apex_x, apex_z)).has_positions(x_m, z_m):
            return cls.of(ranges_m, angles, (apex_x, apex_z))
        return None

    def has_positions(self, x_m: NDArray[np.float64], z_m: NDArray[np.float64]) -> bool:
        """Return whether the pixels lie at these (H, W) positions."""
        return np.allclose(self.positions_m(), (x_m, z_m), 0, SAME_POSITION_M)

    def even_steps_m(self) -> list[float] | None:
        """Return the signed [row step, column step] in m, or None for a sector or an uneven grid."""
        axes = self.rows_m, self.columns
        steps = [(axis[-1] - axis[0]) / (len(axis) - 1) for axis in axes]
        drift = (np.ptp(np.divide(axis, step) - np.arange(len(axis))) for axis, step in zip(axes, steps, strict=True))
        return steps if self.apex_m is None and max(drift) < EVEN_WITHIN else None

    def as_arrays(self) -> dict[str, Any]:
        """Return the axes, and a sector's apex, under the names by which a grid is recognised in a file."""
        if self.apex_m is None:
            return {"z_m": np.array(self.rows_m), "x_m": np.array(self.columns)}
        return {"range_m": np.array(self.rows_m), "angle_rad": np.array(self.columns), "apex_m": np.array(self.apex_m)}

    def positions_m(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each pixel's x and z in m, as two (H, W) arrays."""
        columns, rows = np.meshgrid(self.columns, self.rows_m)
        if self.apex_m is None:
            return columns, rows
        return self.apex_m[0] + rows * np.sin(columns), self.apex_m[1] + rows * np.cos(columns)

    def indices(self, x_m: NDArray[np.float64], z_m: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        """Return the fractional row and column indices of each position, with NaN where it is beyond that axis."""
        if self.apex_m is not None:
            x_m, z_m = x_m - self.apex_m[0], z_m - self.apex_m[1]
            x_m, z_m = np.arctan2(x_m, z_m), np.hypot(x_m, z_m)
        return [
            np.interp(wanted, np.sort(axis), np.argsort(axis), np.nan, np.nan)
            for wanted, axis in ((z_m, self.rows_m), (x_m, self.columns))
        ]
