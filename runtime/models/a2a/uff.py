"""Reading the layout and grid of beamformed data in USTB's UFF files."""

import math
import re
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import SAME_POSITION_M, Grid
from usct_edge.runtime.models.a2a.axes import APERTURE, CHANNEL_DATA, COMPOUNDED, FRAME, UNUSED
from usct_edge.runtime.models.a2a.iq_array import PIXEL, Arrays, IqArray
from usct_edge.runtime.models.a2a.limits import MAX_SAMPLES, MIN_APERTURES
from usct_edge.runtime.readers.array_like import MAX_SETTING_VALUES, flat_values


def describe(recording: IqArray, arrays: Arrays, group: str) -> None:
    """Set the recording's name, axes and grid from its UFF group, or its `refusal` if A2A cannot use it.

    The axes are (pixel, channel, wave, frame), or the reverse on disk. Trailing axes of length 1 may be missing.
    """
    if not any(name.startswith(f"{group}scan/") for name in arrays):
        if f"{group}sampling_frequency" in arrays:
            recording.refusal = f"is channel data. {CHANNEL_DATA}"
        return
    scan = {name.removeprefix(f"{group}scan/"): arrays[name] for name in arrays if name.startswith(f"{group}scan/")}
    is_sector = bool(_read(scan, "azimuth_axis").size)
    rows, columns = (
        _read(scan, name) for name in (("depth_axis", "azimuth_axis") if is_sector else ("z_axis", "x_axis"))
    )
    outer_sizes = recording.shape[:1] + recording.shape[-1:]
    if len(rows) * len(columns) not in outer_sizes or len(recording.shape) > 4:
        recording.refusal = "has no linear or sector scan of its own size. Save it with one, or as a plain array"
        return
    recording.name = group.rstrip("/")
    if len(rows) * len(columns) > MAX_SAMPLES // MIN_APERTURES:
        recording.refusal = f"has {len(rows)} x {len(columns)} pixels, which is too many. Crop or decimate it"
        return
    if (located := _locate_pixels(scan, Grid.of(rows, columns, _apex_m(scan) if is_sector else None))) is None:
        recording.refusal = (
            "has a scan with a transform or several origins, and no scan/x and scan/z that form an upright rectangle "
            "or one sector. Beamform it on such a scan, or save it as a plain array"
        )
        return
    grid, order = located
    logical_shape = recording.shape if outer_sizes[0] == len(rows) * len(columns) else recording.shape[::-1]
    _, channels, waves, *_ = (*logical_shape, 1, 1, 1)
    axes = (PIXEL, *((APERTURE, UNUSED) if waves == 1 else (UNUSED, APERTURE)), FRAME)[: len(logical_shape)]
    recording.axes = axes if outer_sizes[0] == len(rows) * len(columns) else axes[::-1]
    recording.pixels = (len(rows), len(columns), order)
    recording.grid = lambda *_: grid
    if not recording.is_complex:
        recording.refusal = "is real: an envelope or RF. A2A needs IQ, with its phase"
    elif channels == waves == 1:
        recording.refusal = f"has one wave, so it is already compounded. {COMPOUNDED}: beamform on receive only"
    elif min(channels, waves) > 1:
        recording.refusal = f"keeps {channels} receive channels apart for each of {waves} waves. Sum the channels"


def _locate_pixels(scan: Arrays, declared: Grid) -> tuple[Grid, Literal["C", "F"]] | None:
    """Return the scan's grid and the order of its pixels, or None if no grid describes them.

    `declared` comes from the scan's axes, which omit a transform and the origins of single lines. The positions of
    the pixels include both, so they decide wherever the file has them.
    """
    shape = len(declared.rows_m), len(declared.columns)
    x_m, y_m, z_m = (_read(scan, name, math.prod(shape)) for name in "xyz")
    if not x_m.size == z_m.size == math.prod(shape):
        moves = (name for name in scan if re.match(r"transform|(origin|apex)/(.*/|elevation)", name))
        return None if any(_read(scan, name).any() for name in moves) else (declared, "F")
    if y_m.size and np.ptp(y_m) > SAME_POSITION_M:
        return None
    # USTB stores pixels with depth varying fastest, but pyuff-ustb's sector scans do not.
    orders: tuple[Literal["C", "F"], ...] = "F", "C"
    for order in orders:
        mesh = x_m.reshape(shape, order=order), z_m.reshape(shape, order=order)
        if grid := declared if declared.has_positions(*mesh) else Grid.through(*mesh):
            return grid, order
    return None


def _apex_m(scan: Arrays) -> tuple[float, float]:
    """Return the (x, z) of a sector's single origin."""
    origin = "origin" if "origin/distance" in scan else "apex"
    distance, azimuth = (float(_read(scan, f"{origin}/{name}").sum()) for name in ("distance", "azimuth"))
    return distance * math.sin(azimuth), distance * math.cos(azimuth)


def _read(scan: Arrays, name: str, most: int = MAX_SETTING_VALUES) -> NDArray[Any]:
    return flat_values(scan[name], f"scan/{name}", most) if name in scan else np.empty(0)
