"""The InterBuffers of a Verasonics workspace. `prefix` names the struct that it was saved in, if any."""

import logging
import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.axes import APERTURE, COMPOUNDED, FRAME, UNUSED, X, Z
from usct_edge.runtime.models.a2a.iq_array import Arrays, IqArray

DEFAULT_M_S = 1540.0  # the scanner's own


def describe(recording: IqArray, arrays: Arrays, prefix: str, number: str = "1") -> None:
    """Axes are (depth, lateral, section, page, frame), less any trailing ones of length 1."""
    _, _, sections, pages, *_ = (*recording.shape, 1, 1, 1)
    recording.axes = (Z, X, UNUSED, APERTURE, FRAME)[: len(recording.shape)]
    recording.grid = partial(grid, arrays, prefix)
    for buffer in (f"InterBuffer({number})", *["InterBuffer"] * (number == "1")):
        if (last := _read(arrays, f"{prefix}Resource.{buffer}.lastFrame")).size and last[0] >= 1:
            recording.newest = int(last[0]) - 1
    if sections > 1:
        recording.refusal = (
            f"has {sections} sections, so it is a volume. Save one section, or if that axis holds the sub-apertures, "
            f"pass --axes, such as {Z},{X},{APERTURE}"
        )
    elif pages == 1:
        recording.refusal = (
            f"has one page, into which the script summed its transmits. {COMPOUNDED}: raise the InterBuffer's "
            "pagesPerFrame, and give each transmit its own ReconInfo.pagenum"
        )


def grid(arrays: Arrays, prefix: str, height: int, width: int) -> Grid | None:
    """From the PData of this size or, as a buffer may be larger than its image, one that fits within it."""
    owners = {found[0] for name in arrays if (found := re.match(rf"{re.escape(prefix)}PData(\(\d+\))?(?=\.)", name))}
    sizes = {owner: size for owner in owners if len(size := tuple(_read(arrays, f"{owner}.Size")[:2])) == 2}
    fitting = [owner for owner, size in sizes.items() if size == (height, width)]
    fitting = fitting or [owner for owner, size in sizes.items() if size[0] <= height and size[1] <= width]
    if not (frequency_mhz := _read(arrays, f"{prefix}Trans.frequency")).size:
        reason = "no Trans.frequency"
    else:
        wavelength_m = (
            _read(arrays, f"{prefix}Resource.Parameters.speedOfSound", DEFAULT_M_S)[0] / frequency_mhz[0] / 1e6
        )
        if len(grids := {_grid_of(arrays, owner, wavelength_m, height, width) for owner in fitting} - {None}) == 1:
            return grids.pop()
        reason = f"{'several' if grids else 'no'} PData with a PDelta and an Origin for {height} x {width} pixels"
    logging.getLogger(__name__).warning(
        "The workspace has %s, so its grid is not known. Save PData, Trans and Resource too, or use --pixel-mm.",
        reason,
    )
    return None


def _grid_of(arrays: Arrays, owner: str, wavelength_m: float, height: int, width: int) -> Grid | None:
    polar = "".join(map(chr, _read(arrays, f"{owner}.Coord").astype(int))) == "polar"
    fields = ("dT", "dR", "dZ") if polar else ("dX", "dY", "dZ")
    step = np.concatenate([_read(arrays, f"{owner}.PDelta{name}") for name in ("", *(f".{name}" for name in fields))])
    origin = _read(arrays, f"{owner}.Origin") * wavelength_m
    if len(step) != 3 or len(origin) != 3:
        return None
    rows, columns = np.arange(height) * wavelength_m, np.arange(width)
    if polar:  # The steps are then (angle, range).
        centre = (_read(arrays, f"{owner}.Size")[1] - 1) / 2
        return Grid.of(rows * step[1], (columns - centre) * step[0], (origin[0], origin[2]))
    return Grid.of(origin[2] + rows * step[2], origin[0] + columns * step[0] * wavelength_m)


def _read(arrays: Arrays, name: str, default: Any = ()) -> NDArray[Any]:
    return np.ravel(arrays[name][...] if name in arrays else default).astype(float)
