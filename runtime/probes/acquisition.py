"""The settings of an acquisition that a fit holds for, as one text. Weights serve only frames with the same text."""

import math

from usct_edge.runtime.core.grid import Grid

UNKNOWN = "unknown spacing"
UNRECORDED = "unrecorded spacing"  # of an update in a store of format 1, until the probe's next frame


def acquisition_of(grid: Grid | None) -> str:
    """Return a frame's pixel spacing as text, such as `0.1 x 0.3 mm`, or `0.1 mm x 0.5 degrees` for a sector.

    Each step is the mean along its axis, and keeps its sign, because reversing an axis mirrors the spectrum.

    Stores hold this text, so it must not change. A further setting, such as the centre frequency, is appended for the
    frames that state it. Other frames then keep their text and their weights, and the store needs no migration.
    """
    if grid is None:
        return UNKNOWN
    rows = _rounded(1e3 * _mean_step(grid.rows_m))
    if grid.apex_m is None:
        return f"{rows} x {_rounded(1e3 * _mean_step(grid.columns))} mm"
    return f"{rows} mm x {_rounded(math.degrees(_mean_step(grid.columns)))} degrees"


def _mean_step(axis: tuple[float, ...]) -> float:
    return (axis[-1] - axis[0]) / (len(axis) - 1) if len(axis) > 1 else 0.0


def _rounded(step: float) -> str:
    """Return three significant digits. A first rounding keeps float32 noise from deciding a tie such as 0.1925."""
    return f"{float(f'{step:.5g}'):.3g}"
