"""Reading the layout and grid of the InterBuffers in a Verasonics workspace.

In every function, `prefix` names the struct that the workspace was saved in, or is empty.
"""

import logging
import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.axes import APERTURE, COMPOUNDED, FRAME, UNUSED, X, Z
from usct_edge.runtime.models.a2a.iq_array import Arrays, IqArray
from usct_edge.runtime.readers.array_like import flat_values

DEFAULT_M_S = 1540.0  # the scanner's default speed of sound


def describe(recording: IqArray, arrays: Arrays, prefix: str, number: str = "1") -> None:
    """Set the recording's axes, grid and newest frame from InterBuffer `number`, and its `refusal` if it is unusable.

    The axes are (depth, lateral, section, page, frame). Trailing axes of length 1 may be missing.
    """
    _, _, sections, pages, *_ = (*recording.shape, 1, 1, 1)
    recording.axes = (Z, X, UNUSED, APERTURE, FRAME)[: len(recording.shape)]
    recording.grid = partial(grid, arrays, prefix)
    recording.is_buffer = True
    buffers = [f"InterBuffer({number})"]
    if number == "1":
        buffers.append("InterBuffer")
    for buffer in buffers:
        if (last := _read(arrays, f"{prefix}Resource.{buffer}.lastFrame")).size and last[0] >= 1:
            recording.newest = int(last[0]) - 1
    if sections > 1:
        recording.refusal = f"has {sections} sections, so it is a volume. Save one section"
        if len(recording.shape) < 5 or pages == 1:  # MATLAB's squeeze moves the pages to the axis of the sections.
            later_axes = (FRAME,) if len(recording.shape) == 4 else (UNUSED, FRAME)
            axes = ",".join((Z, X, APERTURE, *later_axes)[: len(recording.shape)])
            recording.refusal += f", or if that axis holds the sub-apertures, pass --axes {axes}"
    elif pages == 1:
        recording.refusal = (
            f"has one page, into which the script summed its transmits. {COMPOUNDED}: raise the InterBuffer's "
            "pagesPerFrame, and give each transmit its own ReconInfo.pagenum"
        )


def grid(arrays: Arrays, prefix: str, height: int, width: int) -> Grid | None:
    """Return the grid of the PData of this size in pixels, or log a warning and return None if it is not known.

    A buffer may be larger than its image, so a smaller PData is used if none matches exactly.
    """
    pdata_names = {
        found[0] for name in arrays if (found := re.match(rf"{re.escape(prefix)}PData(\(\d+\))?(?=\.)", name))
    }
    sizes = {pdata: size for pdata in pdata_names if len(size := tuple(_read(arrays, f"{pdata}.Size")[:2])) == 2}
    fitting = [pdata for pdata, size in sizes.items() if size == (height, width)]
    fitting = fitting or [pdata for pdata, size in sizes.items() if size[0] <= height and size[1] <= width]
    if not (frequency_mhz := _read(arrays, f"{prefix}Trans.frequency")).size:
        reason = "no Trans.frequency"
    else:
        wavelength_m = (
            _read(arrays, f"{prefix}Resource.Parameters.speedOfSound", DEFAULT_M_S)[0] / frequency_mhz[0] / 1e6
        )
        if len(grids := {_grid_of(arrays, pdata, wavelength_m, height, width) for pdata in fitting} - {None}) == 1:
            return grids.pop()
        reason = f"{'several' if grids else 'no'} PData with a PDelta and an Origin for {height} x {width} pixels"
    logging.getLogger(__name__).warning(
        "The workspace has %s, so its grid is not known. Save PData, Trans and Resource too, or use --pixel-mm.",
        reason,
    )
    return None


def _grid_of(arrays: Arrays, pdata: str, wavelength_m: float, height: int, width: int) -> Grid | None:
    polar = "".join(map(chr, _read(arrays, f"{pdata}.Coord").astype(int))) == "polar"
    fields = ("dT", "dR", "dZ") if polar else ("dX", "dY", "dZ")
    step = np.concatenate([_read(arrays, f"{pdata}.PDelta{name}") for name in ("", *(f".{name}" for name in fields))])
    origin = _read(arrays, f"{pdata}.Origin") * wavelength_m
    if len(step) != 3 or len(origin) != 3:
        return None
    rows, columns = np.arange(height) * wavelength_m, np.arange(width)
    if polar:  # The steps are then (angle, range).
        centre = (_read(arrays, f"{pdata}.Size")[1] - 1) / 2
        return Grid.of(rows * step[1], (columns - centre) * step[0], (origin[0], origin[2]))
    return Grid.of(origin[2] + rows * step[2], origin[0] + columns * step[0] * wavelength_m)


def _read(arrays: Arrays, name: str, default: Any = ()) -> NDArray[Any]:
    return flat_values(arrays[name], name) if name in arrays else np.ravel(default).astype(float)
