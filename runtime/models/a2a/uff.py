"""Reading the layout and grid of beamformed data in USTB's UFF files."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.axes import APERTURE, COMPOUNDED, FRAME, UNUSED
from usct_edge.runtime.models.a2a.iq_array import PIXEL, Arrays, IqArray


def describe(recording: IqArray, arrays: Arrays, group: str) -> None:
    """Set the recording's name, axes and grid from its UFF group, or its `refusal` if A2A cannot use it.

    The axes are (pixel, channel, wave, frame), or the reverse on disk. Trailing axes of length 1 may be missing.
    """

    def read(name: str) -> NDArray[Any]:
        return np.ravel(arrays.get(f"{group}scan/{name}", np.empty(0))[...]).astype(float)

    if f"{group}sampling_frequency" in arrays and not any(name.startswith(f"{group}scan/") for name in arrays):
        recording.refusal = "is channel data. Beamform it first, and keep the waves apart"
    if not any(name.startswith(f"{group}scan/") for name in arrays):
        return
    sector = bool(read("azimuth_axis").size)
    rows, columns = (read("depth_axis"), read("azimuth_axis")) if sector else (read("z_axis"), read("x_axis"))
    outer_sizes = recording.shape[0], recording.shape[-1]
    if len(rows) * len(columns) not in outer_sizes or len(recording.shape) > 4:
        recording.refusal = "has no linear or sector scan of its own size. Save it with one, or as a plain array"
        return
    apex = None
    if sector:
        origin = "origin" if read("origin/distance").size else "apex"
        distance, azimuth = (float(read(f"{origin}/{name}").sum()) for name in ("distance", "azimuth"))
        apex = distance * math.sin(azimuth), distance * math.cos(azimuth)
    grid = Grid.of(rows, columns, apex)
    # USTB stores pixels with depth varying fastest, but pyuff-ustb's sector scans do not. The positions tell which.
    is_row_major = read("z").shape == (len(rows) * len(columns),) and np.allclose(
        read("z"), grid.positions_m()[1].ravel(), 0, 1e-7
    )
    logical_shape = recording.shape if outer_sizes[0] == len(rows) * len(columns) else recording.shape[::-1]
    _, channels, waves, *_ = (*logical_shape, 1, 1, 1)
    axes = (PIXEL, *((APERTURE, UNUSED) if waves == 1 else (UNUSED, APERTURE)), FRAME)[: len(logical_shape)]
    recording.axes = axes if outer_sizes[0] == len(rows) * len(columns) else axes[::-1]
    recording.pixels = (len(rows), len(columns), "C" if is_row_major else "F")
    recording.grid = lambda *_: grid
    recording.name = group.rstrip("/")
    if not recording.is_complex:
        recording.refusal = "is real: an envelope or RF. A2A needs IQ, with its phase"
    elif channels == waves == 1:
        recording.refusal = f"has one wave, so it is already compounded. {COMPOUNDED}: beamform on receive only"
    elif min(channels, waves) > 1:
        recording.refusal = f"keeps {channels} receive channels apart for each of {waves} waves. Sum the channels"
