"""The plain form: an array of channel data, beside one small array for each of its `Facts`."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.facts import Facts
from usct_edge.runtime.channels.forms.recording import Arrays, Recording, as_complex
from usct_edge.runtime.channels.limits import MAX_ELEMENTS, MAX_TRANSMITS
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.readers.array_like import flat_values, i_then_q, verify

# These are the usual names of data before beamforming, such as channels, channel_iq, RcvData and raw_data.
NAME = re.compile(r"(?i)(.*[/.])?((iq_?|rf_?)?(channels?|chan|ch|rcv)(_?(iq|rf|data))*|raw_data|rf(_?data)?)")
FRAME, TRANSMIT, SAMPLE, ELEMENT, PART = AXES = "frame", "transmit", "sample", "element", "part"
VECTORS = "element_x_m", "element_z_m", "angles_rad", "angles_deg", "start_time_s", "unused_elements"
MATRICES = "sources_m", "tx_delays_s"


def find(arrays: Arrays) -> list[str]:
    """Return the names of the arrays that are named as channel data."""
    return [name for name, array in arrays.items() if NAME.fullmatch(name) and len(array.shape) >= 2]


def read(arrays: Arrays, name: str, axes: str | None = None) -> Recording:
    """Describe the array `name`. Its facts are those in its own group or struct, or in the nearest one above."""
    array = arrays[name]
    fields = array.dtype.names or ()
    if array.dtype.kind not in "fiuc" and len(fields) != 2:
        raise ValueError(f"it holds {array.dtype} values, and not numbers")
    order = _named_axes(axes, array.shape) if axes else _usual_axes(array.shape)
    sizes = dict(zip(order, array.shape, strict=True))
    shape = sizes.get(TRANSMIT, 1), sizes[SAMPLE], sizes[ELEMENT]
    stored = [axis for axis in order if axis != FRAME]
    verify(array)

    def frame(index: int) -> NDArray[Any]:
        values = np.asarray(array[tuple(index if axis == FRAME else slice(None) for axis in order)])
        values = values.transpose([stored.index(axis) for axis in AXES if axis in stored])
        if fields:
            values = as_complex(*(values[field] for field in i_then_q(fields)))
        elif PART in order:
            values = as_complex(values[..., 0], values[..., 1])
        return values.reshape(shape)

    settings = _settings_beside(arrays, name)
    is_iq = array.dtype.kind == "c" or bool(fields) or PART in order
    return Recording(sizes.get(FRAME, 1), shape, is_iq, frame, _facts(settings), _grid(settings))


def _usual_axes(shape: tuple[int, ...]) -> tuple[str, ...]:
    parts = (PART,) if shape[-1:] == (2,) else ()
    if not 2 <= (count := len(shape) - len(parts)) <= 4:
        raise ValueError(f"its shape is {shape}, and not (frame, transmit, sample, element)")
    return (FRAME, TRANSMIT, SAMPLE, ELEMENT)[-count:] + parts


def _named_axes(text: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    axes = tuple(name.strip().lower() for name in text.split(","))
    if set(axes[len(shape) :]) <= {FRAME, TRANSMIT}:  # MATLAB drops trailing axes of length 1.
        axes = axes[: len(shape)]
    sizes = dict(zip(axes, shape, strict=False))
    if (
        not {SAMPLE, ELEMENT} <= set(axes) <= set(AXES)
        or not len(sizes) == len(axes) == len(shape)
        or sizes.get(PART, 2) != 2
    ):
        raise ValueError(
            f"--axes {text} does not describe its shape, {shape}; name each axis in order: {SAMPLE} and {ELEMENT}, and "
            f"where there is one, {FRAME}, {TRANSMIT} or {PART} (I, then Q)"
        )
    return axes


def _settings_beside(arrays: Arrays, name: str) -> Arrays:
    """Return the arrays in each group that encloses `name`, by their last names. A nearer one hides a farther one."""
    groups = ["", *(name[: found.end()] for found in re.finditer("[/.]", name))]
    return {other.removeprefix(group): arrays[other] for group in groups for other in arrays if other.startswith(group)}


def _facts(settings: Arrays) -> Facts:
    values: dict[str, Any] = {}
    for key in settings.keys() & Facts.__struct_fields__:
        if not math.prod(shape := settings[key].shape):
            continue
        flat = flat_values(settings[key], key, MAX_TRANSMITS * MAX_ELEMENTS if key in VECTORS + MATRICES else 1)
        if key in MATRICES:
            values[key] = flat.reshape(-1, shape[-1] if shape else 1)
        else:
            values[key] = flat if key in VECTORS else flat[0]
    return Facts.of(**values)


def _grid(settings: Arrays) -> Grid | None:
    for names in (("z_m", "x_m"), ("range_m", "angle_rad")):
        if settings.keys() >= set(names):
            rows, columns = (_axis(settings, name, along) for along, name in enumerate(names))
            if names[0] == "z_m":
                return Grid.of(rows, columns)
            apex_x, apex_z = flat_values(settings["apex_m"], "apex_m", 2) if "apex_m" in settings else (0.0, 0.0)
            return Grid.of(rows, columns, (float(apex_x), float(apex_z)))
        if names[0] in settings or "x_m" in settings:
            raise ValueError(f"a grid needs both {names[0]} and {names[1]}, and it has only one of them")
    return None


def _axis(settings: Arrays, name: str, along: int) -> NDArray[np.float64]:
    """Return a grid's axis, from a vector or from a mesh that varies `along` one axis."""
    values, shape = flat_values(settings[name], name), settings[name].shape
    return np.moveaxis(values.reshape(shape), along, 0)[:, 0] if len(shape) == 2 and min(shape) > 1 else values
