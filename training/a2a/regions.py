"""The regions that a scene is scored on: masks from a file, or discs that the user types."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.a2a.frames import IqFrames
from usct_edge.runtime.arrays import describe, open_arrays
from usct_edge.runtime.errors import UsctError, reading
from usct_edge.runtime.grid import Grid
from usct_edge.training.a2a import metrics

Regions = dict[str, NDArray[np.bool_]]


def read_regions(path: Path, shape: tuple[int, ...]) -> Regions:
    """The masks named roi_signal and so on, where any value but 0 is inside."""
    with reading(path, "regions"), open_arrays(path) as arrays:
        masks = {name: arrays[f"roi_{name}"][...] != 0 for name in metrics.REGIONS if f"roi_{name}" in arrays}
    for name, mask in masks.items():
        if mask.shape != shape:
            raise UsctError(
                f"roi_{name} in {path} has the shape {mask.shape}, and the frames {shape}. Save it as (H, W)."
            )
    return masks


def disc(text: str, shape: tuple[int, ...], grid: Grid | None) -> tuple[str, NDArray[np.bool_]]:
    """From NAME=X,Z,RADIUS, in mm where the grid is known and else in pixels."""
    number = r"\s*([-+]?(?:\d+\.?\d*|\.\d+))\s*"
    if not (found := re.fullmatch(rf"\s*({'|'.join(metrics.REGIONS)})\s*={number},{number},{number}", text.lower())):
        raise UsctError(f"--disc {text} is not NAME=X,Z,RADIUS, with a NAME from: {', '.join(metrics.REGIONS)}.")
    x, z = _positions(shape, grid)
    return found[1], np.hypot(x - float(found[2]), z - float(found[3])) <= float(found[4])


def _positions(shape: tuple[int, ...], grid: Grid | None) -> NDArray[np.float64]:
    return 1e3 * np.array(grid.positions_m()) if grid else np.indices(shape, float)[::-1]


def chosen_regions(frames: IqFrames, file: Path | None, discs: Sequence[str]) -> Regions:
    """The data's own, unless a file names others; discs replace either."""
    shape = frames.shape[1:]
    regions = read_regions(file or frames.path, shape)
    if file and not regions:
        with open_arrays(file) as arrays:
            raise UsctError(f"{file} holds {describe(arrays)}. Name its masks roi_{', roi_'.join(metrics.REGIONS)}.")
    if discs and frames.grid is None:
        logging.getLogger(__name__).warning("%s has no grid, so the discs are in pixels.", frames.path)
    typed = dict(disc(text, shape, frames.grid) for text in discs)
    if len(typed) < len(discs):
        raise UsctError("Two discs have the same name. Give each region once, or join them in a --regions file.")
    regions |= typed
    for name, mask in regions.items():
        if not mask.any():
            x, z = (f"{at.min():.3g} to {at.max():.3g}" for at in _positions(shape, frames.grid))
            unit = "mm" if frames.grid else "pixels"
            raise UsctError(f"The {name} region holds no pixel. In {unit}, x runs from {x}, and z from {z}.")
    if (regions.get("signal", np.False_) & regions.get("noise", np.False_)).any():
        raise UsctError("The signal and noise regions overlap. Move them apart.")
    if regions.keys() - {"wire"} and not ("signal" in regions and regions.keys() & {"noise", "faint"}):
        raise UsctError("Contrast needs a signal region and another to compare it with. Give both signal and noise.")
    return regions
