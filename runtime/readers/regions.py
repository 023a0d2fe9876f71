"""Regions of interest in an image: masks from a file, or discs given on the command line."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.readers.arrays import describe, open_arrays

Regions = dict[str, NDArray[np.bool_]]
PREFIX = "roi_"


def read_masks(path: Path, shape: tuple[int, ...], names: Collection[str] | None = None) -> Regions:
    """Return a file's arrays named roi_NAME as boolean masks of `shape` (H, W), by NAME.

    Any non-zero value is inside the region. If `names` is given, only those regions are read.
    """
    with reading(path, "regions"), open_arrays(path) as arrays:
        found = [key.removeprefix(PREFIX) for key in arrays if key.startswith(PREFIX)]
        chosen = {name: arrays[PREFIX + name] for name in names or found if name in found}
        for name, mask in chosen.items():
            if mask.shape != shape:
                raise UsctError(
                    f"{PREFIX}{name} in {path} has the shape {mask.shape}, and the images {shape}. Save it as (H, W)."
                )
        return {name: mask[...] != 0 for name, mask in chosen.items()}


def disc_mask(shape: tuple[int, ...], grid: Grid | None, x: float, z: float, radius: float) -> NDArray[np.bool_]:
    """Return the (H, W) mask of a disc. `x`, `z` and `radius` are in mm, or in pixels if there is no grid."""
    across, down = _positions(shape, grid)
    return np.hypot(across - x, down - z) <= radius


def chosen_regions(
    shape: tuple[int, ...],
    grid: Grid | None,
    file: Path | None,
    discs: Sequence[str],
    names: Collection[str] | None = None,
    otherwise: Regions | None = None,
) -> Regions:
    """Return (H, W) masks by name: those in `file` (or `otherwise`, if there is no file), plus the `discs`.

    Each disc is NAME=X,Z,RADIUS, and replaces a mask of the same name. Raises UsctError if a region is empty.
    """
    regions = read_masks(file, shape, names) if file else dict(otherwise or {})
    if file and not regions:
        with open_arrays(file) as arrays:
            wanted = ", ".join(PREFIX + name for name in names or ["NAME"])
            raise UsctError(f"{file} holds {describe(arrays)}. Name its masks {wanted}, in an .npz, HDF5 or .mat file.")
    disc_masks = dict(_disc(text, shape, grid, names) for text in discs)
    if len(disc_masks) < len(discs):
        raise UsctError("Two discs have the same name. Give each region once, or join them in a --regions file.")
    regions |= disc_masks
    for name, mask in regions.items():
        if not mask.any():
            x, z = (f"{axis.min():.3g} to {axis.max():.3g}" for axis in _positions(shape, grid))
            unit = "mm" if grid else "pixels"
            raise UsctError(f"The {name} region holds no pixel. In {unit}, x runs from {x}, and z from {z}.")
    return regions


def _disc(
    text: str, shape: tuple[int, ...], grid: Grid | None, names: Collection[str] | None
) -> tuple[str, NDArray[np.bool_]]:
    number = r"\s*([-+]?(?:\d+\.?\d*|\.\d+))\s*"
    match = re.fullmatch(rf"\s*([^=]*[^=\s])\s*={number},{number},{number}", text.lower() if names else text)
    if not match or (names and match[1] not in names):
        choice = f", with a NAME from: {', '.join(names)}" if names else ", such as lesion=30,20,4"
        raise UsctError(f"--disc {text} is not NAME=X,Z,RADIUS{choice}.")
    return match[1], disc_mask(shape, grid, *map(float, match.groups()[1:]))


def _positions(shape: tuple[int, ...], grid: Grid | None) -> NDArray[np.float64]:
    """Return each pixel's x and z as (2, H, W), in mm, or in pixels if there is no grid."""
    return 1e3 * np.array(grid.positions_m()) if grid else np.indices(shape, float)[::-1]
