"""Finding the IQ in a file (plain arrays, Verasonics buffers or USTB beamformed data), each with its pixel grid."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from usct_edge.runtime.channels.forms import plain
from usct_edge.runtime.models.a2a import named_grid, uff, verasonics
from usct_edge.runtime.models.a2a.axes import CHANNEL_DATA, COMPOUNDED
from usct_edge.runtime.models.a2a.iq_array import Arrays, IqArray
from usct_edge.runtime.readers.array_like import PART_NAMES

CLEAN = "clean"  # the array in which a simulated scene keeps its noise-free IQ


def recordings(arrays: Arrays) -> list[IqArray]:
    """Return every candidate IQ array among a file's arrays."""
    numbers = {name: array for name, array in arrays.items() if _is_numeric(array.dtype)}
    found = list(_join_i_and_q(numbers))
    scans = [recording.name for recording in found if recording.could_be_iq]
    for recording in found:
        recording.grid = partial(named_grid.grid, numbers, recording.name, scans)
        _add_format_details(recording, numbers)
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
        yield IqArray(name, parts)


def _add_format_details(recording: IqArray, arrays: Arrays) -> None:
    if recording.name.endswith("beamformed_data/values"):
        recording.refusal = f"is zea's beamformed_data, in which the transmits are already summed. {COMPOUNDED}"
    elif recording.name.startswith("US/US_DATASET"):
        recording.refusal = f"is PICMUS data, which is compounded or not yet beamformed. {COMPOUNDED}"
    elif plain.NAME.fullmatch(re.sub(r"(?i)[/._](real|re|i)$", "", recording.name)) and len(recording.shape) > 2:
        recording.refusal = f"is named as channel data. {CHANNEL_DATA}. If it is already beamformed, name it iq"
    elif found := re.fullmatch(r"(.*?)(?:IData|IQData)\{(\d+)\}", recording.name):
        verasonics.describe(recording, arrays, found[1], found[2])
    elif re.fullmatch(r"IData|IQData", recording.name) and "PData.Size" in arrays:
        recording.grid = lambda height, width: verasonics.grid(arrays, "", height, width)
        if len(recording.shape) > 3 and recording.shape[2] == 1:
            verasonics.describe(recording, arrays, "")
    elif found := re.fullmatch(r"(.*/)data(/real)?", recording.name):
        uff.describe(recording, arrays, found[1])
