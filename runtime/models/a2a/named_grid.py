"""The pixel grid of a plain IQ array, from coordinate arrays whose names state their unit, such as z_mm."""

import logging
import math
import re
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.iq_array import Arrays
from usct_edge.runtime.readers.array_like import BrokenLink

UNITS = {"m": 1, "cm": 1e-2, "mm": 1e-3, "rad": 1, "deg": math.pi / 180}
COORDINATE = re.compile(rf"(z|x|range|angle|apex)_({'|'.join(UNITS)})")
LIKELY_COORDINATE = re.compile(r"(?i)[xz](_?axis|_\w{1,3})?")

Distance = tuple[int, bool]  # the number of groups to go up from the IQ, and whether the way then leads down again


def grid(arrays: Arrays, name: str, scans: Collection[str], height: int, width: int) -> Grid | None:
    """Return the grid of the IQ array `name`, or None. `scans` names all the arrays in the file that could be IQ.

    Each coordinate comes from the nearest enclosing group or struct that has it, and never from another scan's group.
    Raises ValueError if it has the wrong size, or if two that are equally near differ.
    """
    found: dict[str, dict[Distance, list[str]]] = {}
    for other in arrays:
        if (match := COORDINATE.fullmatch(_parts(other)[-1])) and (distance := _distance(name, other, scans)):
            found.setdefault(match[1], {}).setdefault(distance, []).append(other)

    def axis(coordinate: str, along: int, length: int) -> NDArray[np.float64]:
        names = found[coordinate][min(found[coordinate])]
        first, *others = (_vector(arrays, other, (height, width), along, length) for other in names)
        if not all(np.allclose(first, other, 1e-6, 1e-9) for other in others):
            raise ValueError(f"{' and '.join(names)} differ, and either could be its grid; keep one beside the IQ")
        return first

    kinds = [kind for kind in (("range", "angle"), ("z", "x")) if found.keys() >= set(kind)]
    if kinds:
        rows, columns = min(kinds, key=lambda kind: sorted(min(found[coordinate]) for coordinate in kind))
        apex_m = None
        if rows == "range":
            apex_x, apex_z = axis("apex", 0, 2).tolist() if "apex" in found else (0.0, 0.0)
            apex_m = apex_x, apex_z
        return Grid.of(axis(rows, 0, height), axis(columns, 1, width), apex_m)
    likely = (other for other in arrays if LIKELY_COORDINATE.fullmatch(_parts(other)[-1]))
    if names := sorted(other for other in likely if arrays[other].dtype.kind != "c"):
        logging.getLogger(__name__).warning(
            "The file has %s, but a grid needs both z and x with their unit, as z_m and x_m, beside the IQ. "
            "Positions are in pixels.",
            " and ".join(names[:4]),
        )
    return None


def _parts(name: str) -> list[str]:
    return re.split("[/.]", name)


def _distance(name: str, other: str, scans: Collection[str]) -> Distance | None:
    """Return how far the array `other` is from the IQ array `name`, or None if it lies in another scan's group."""
    own_group, group = _parts(name)[:-1], _parts(other)[:-1]
    shared = max(n for n in range(len(own_group) + 1) if own_group[:n] == group[:n])
    is_below = len(group) > shared
    if is_below and any(_parts(scan)[:-1][: shared + 1] == group[: shared + 1] for scan in scans):
        return None
    return len(own_group) - shared, is_below


def _vector(arrays: Arrays, name: str, shape: tuple[int, int], along: int, length: int) -> NDArray[np.float64]:
    """Return `length` coordinates in m or rad, from a vector or from a mesh of `shape` that varies `along` one axis."""
    array = arrays[name]
    size = math.prod(array.shape)
    # The declared size is tested first, because a small file can declare an array of any size.
    if size == length or array.shape == shape or isinstance(array, BrokenLink):
        values = np.asarray(array[...], float)
        if values.shape == shape and np.allclose(values, values.take([0], 1 - along), 1e-6, 0):
            values = values.take(0, 1 - along)
        if values.size == length:
            return values.ravel() * UNITS[name.rpartition("_")[2]]
    raise ValueError(f"{name} has {size} entries, where {length} are needed")
