"""Finding the IQ in a file (plain arrays, Verasonics buffers or USTB beamformed data), each with its pixel grid."""

import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a import uff, verasonics
from usct_edge.runtime.models.a2a.axes import COMPOUNDED
from usct_edge.runtime.models.a2a.iq_array import PART_NAMES, Arrays, IqArray

CLEAN = "clean"  # the array in which a simulated scene keeps its noise-free IQ
UNITS = {"m": 1, "cm": 1e-2, "mm": 1e-3, "rad": 1, "deg": math.pi / 180}


def recordings(path: Path, arrays: Arrays) -> list[IqArray]:
    """Return every candidate IQ array among a file's arrays. Raise UsctError for a PICMUS file."""
    if any(name.startswith("US/US_DATASET") for name in arrays):
        raise UsctError(f"{path} is a PICMUS file, which holds compounds or channel data. {COMPOUNDED}.")
    numbers = {name: array for name, array in arrays.items() if _is_numeric(array.dtype)}
    found = [_with_format_details(recording, numbers) for recording in _join_i_and_q(numbers)]
    return [recording for recording in found if len(recording.shape) >= 2 or recording.pixels]


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    if names := dtype.names:
        return len(names) == 2 and any(PART_NAMES.get(name) in names for name in names)
    return dtype.kind in "fiuc"


def _join_i_and_q(arrays: Arrays) -> Iterator[IqArray]:
    """Yield each array as an IqArray. Two arrays whose names differ only by I/Q or real/imag form one IqArray."""
    quadrature = {}
    for name, array in arrays.items():
        for found in re.finditer(r"real|Real|re|Re|I|(?<![a-zA-Z])i|i(?![a-z])", name):
            other = name[: found.start()] + PART_NAMES[found[0]] + name[found.end() :]
            if other in arrays and arrays[other].shape == array.shape and array.dtype.kind in "fiu":
                quadrature[name] = other
    for name in sorted(arrays.keys() - quadrature.values()):
        parts = [arrays[part] for part in (name, quadrature.get(name)) if part is not None]
        yield IqArray(name, parts, lambda height, width: _named_grid(arrays, height, width))


def _with_format_details(recording: IqArray, arrays: Arrays) -> IqArray:
    if recording.name.endswith("beamformed_data/values"):
        recording.refusal = f"is zea's beamformed_data, in which the transmits are already summed. {COMPOUNDED}"
    elif found := re.fullmatch(r"(.*?)(?:IData|IQData)\{(\d+)\}", recording.name):
        verasonics.describe(recording, arrays, found[1], found[2])
    elif re.fullmatch(r"IData|IQData", recording.name) and "PData.Size" in arrays:
        recording.grid = lambda height, width: verasonics.grid(arrays, "", height, width)
        if len(recording.shape) > 3 and recording.shape[2] == 1:
            verasonics.describe(recording, arrays, "")
    elif found := re.fullmatch(r"(.*/)data(/real)?", recording.name):
        uff.describe(recording, arrays, found[1])
    return recording


def _named_grid(arrays: Arrays, height: int, width: int) -> Grid | None:
    """Return the grid from coordinate arrays whose names state their unit, such as z_mm, or None.

    Each array is a vector, or a mesh of the image's shape.
    """
    named = {re.split("[/.]", name)[-1]: array for name, array in arrays.items()}

    def axis(name: str, along: int, length: int) -> NDArray[Any] | None:
        for unit in UNITS.keys() & {full.removeprefix(f"{name}_") for full in named if full.startswith(f"{name}_")}:
            values = np.asarray(named[f"{name}_{unit}"][...], float)
            if values.shape == (height, width) and np.allclose(values, values.take([0], 1 - along), 1e-6, 0):
                values = values.take(0, 1 - along)
            if values.size != length:
                raise ValueError(f"{name}_{unit} has {values.size} entries, where {length} are needed")
            return values.ravel() * UNITS[unit]
        return None

    if (ranges := axis("range", 0, height)) is not None and (angles := axis("angle", 1, width)) is not None:
        apex = axis("apex", 0, 2)
        return Grid.of(ranges, angles, (0.0, 0.0) if apex is None else (apex[0], apex[1]))
    if (z_m := axis("z", 0, height)) is not None and (x_m := axis("x", 1, width)) is not None:
        return Grid.of(z_m, x_m)
    if likely := sorted(
        name for name in named if re.fullmatch(r"(?i)[xz](_?axis|_\w{1,3})?", name) and named[name].dtype.kind != "c"
    ):
        logging.getLogger(__name__).warning(
            "The file has %s, but a grid needs both z and x with their unit, as z_m and x_m. Positions are in pixels.",
            " and ".join(likely),
        )
    return None
