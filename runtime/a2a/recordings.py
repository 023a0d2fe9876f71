"""The sets of IQ in a file: plain arrays, Verasonics buffers and USTB's beamformed data, each with its pixel grid."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.a2a.axes import APERTURE, COMPOUNDED, FRAME, UNUSED, Axes, X, Z
from usct_edge.runtime.arrays import Array
from usct_edge.runtime.errors import UsctError
from usct_edge.runtime.grid import Grid

Arrays = Mapping[str, Array]
PIXEL = "pixel"  # z and x as one axis
CLEAN = "clean"  # the array in which a simulated scene keeps its noise-free IQ
PART_NAMES = {"I": "Q", "i": "q", "real": "imag", "Real": "Imag", "re": "im", "Re": "Im", "r": "i"}
UNITS = {"m": 1, "cm": 1e-2, "mm": 1e-3, "rad": 1, "deg": math.pi / 180}
VERASONICS_M_S = 1540.0  # its default speed of sound


@dataclass
class Recording:
    name: str
    parts: list[Array]  # one array, or I and Q apart
    grid: Callable[[int, int], Grid | None]  # from H and W
    axes: Axes | None = None  # where the format settles them
    pixels: tuple[int, int, str] | None = None  # H, W and NumPy's order, to unfold a PIXEL axis by
    refusal: str | None = None  # why it is of no use to A2A

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    @property
    def is_complex(self) -> bool:
        return len(self.parts) == 2 or self.parts[0].dtype.kind == "c" or bool(self.parts[0].dtype.names)

    def read(self, index: Any) -> list[NDArray[Any]]:
        """As one array, or as I and Q."""
        values = [np.asarray(part[index]) for part in self.parts]
        if names := values[0].dtype.names:
            return [values[0][name] for name in sorted(names, key=lambda name: PART_NAMES.get(name) not in names)]
        return values


def recordings(path: Path, arrays: Arrays) -> list[Recording]:
    if any(name.startswith("US/US_DATASET") for name in arrays):
        raise UsctError(f"{path} is a PICMUS file, which holds compounds or channel data. {COMPOUNDED}.")
    numbers = {name: array for name, array in arrays.items() if _is_numbers(array.dtype)}
    found = [_described(recording, numbers) for recording in _joined(numbers)]
    return [recording for recording in found if len(recording.shape) >= 2 or recording.pixels]


def _is_numbers(dtype: np.dtype[Any]) -> bool:
    if names := dtype.names:
        return len(names) == 2 and any(PART_NAMES.get(name) in names for name in names)
    return dtype.kind in "fiuc"


def _joined(arrays: Arrays) -> Iterator[Recording]:
    """Arrays whose names differ only as I does from Q, or real from imag, are one."""
    quadrature = {}
    for name, array in arrays.items():
        for found in re.finditer(r"real|Real|re|Re|I|(?<![a-zA-Z])i|i(?![a-z])", name):
            other = name[: found.start()] + PART_NAMES[found[0]] + name[found.end() :]
            if other in arrays and arrays[other].shape == array.shape and array.dtype.kind in "fiu":
                quadrature[name] = other
    for name in sorted(arrays.keys() - quadrature.values()):
        parts = [arrays[part] for part in (name, quadrature.get(name)) if part is not None]
        yield Recording(name, parts, lambda height, width: _named_grid(arrays, height, width))


def _described(recording: Recording, arrays: Arrays) -> Recording:
    if recording.name.endswith("beamformed_data/values"):
        recording.refusal = f"is zea's beamformed_data, in which the transmits are already summed. {COMPOUNDED}"
    elif found := re.fullmatch(r"(.*?)(?:IData|IQData)\{\d+\}", recording.name):
        _as_verasonics(recording, arrays, found[1])
    elif re.fullmatch(r"IData|IQData", recording.name) and "PData.Size" in arrays:
        recording.grid = lambda height, width: _verasonics_grid(arrays, "", height, width)
        if len(recording.shape) > 3 and recording.shape[2] == 1:
            _as_verasonics(recording, arrays, "")
    elif found := re.fullmatch(r"(.*/)data(/real)?", recording.name):
        _as_uff(recording, arrays, found[1])
    return recording


def _named_grid(arrays: Arrays, height: int, width: int) -> Grid | None:
    """Only names that state their unit are trusted. Each is a vector, or a mesh of the image's shape."""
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


def _as_verasonics(recording: Recording, arrays: Arrays, prefix: str) -> None:
    """Axes are (depth, lateral, section, page, frame), less any trailing ones of length 1."""
    _, _, sections, pages, *_ = (*recording.shape, 1, 1, 1)
    recording.axes = (Z, X, UNUSED, APERTURE, FRAME)[: len(recording.shape)]
    recording.grid = lambda height, width: _verasonics_grid(arrays, prefix, height, width)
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


def _verasonics_grid(arrays: Arrays, prefix: str, height: int, width: int) -> Grid | None:
    def read(name: str, default: Any = ()) -> NDArray[Any]:
        return np.ravel(arrays[prefix + name][...] if prefix + name in arrays else default).astype(float)

    if not read("Trans.frequency").size:
        return None
    wavelength_m = read("Resource.Parameters.speedOfSound", VERASONICS_M_S)[0] / read("Trans.frequency")[0] / 1e6
    grids = set()
    for owner in {found[1] for name in arrays if (found := re.search(r"(PData(\(\d+\))?)\.PDelta$", name))}:
        step, origin = read(f"{owner}.PDelta"), read(f"{owner}.Origin") * wavelength_m
        if tuple(read(f"{owner}.Size")[:2]) != (height, width) or len(step) != 3 or len(origin) != 3:
            continue
        rows, columns = np.arange(height) * wavelength_m, np.arange(width)
        if "".join(map(chr, read(f"{owner}.Coord").astype(int))) == "polar":  # The steps are then (angle, range).
            grids.add(Grid.of(rows * step[1], (columns - (width - 1) / 2) * step[0], (origin[0], origin[2])))
        else:
            grids.add(Grid.of(origin[2] + rows * step[2], origin[0] + columns * step[0] * wavelength_m))
    return grids.pop() if len(grids) == 1 else None


def _as_uff(recording: Recording, arrays: Arrays, group: str) -> None:
    """Axes are (pixel, channel, wave, frame), less any trailing ones of length 1, and in either order on disk."""

    def read(name: str) -> NDArray[Any]:
        return np.ravel(arrays.get(f"{group}scan/{name}", np.empty(0))[...]).astype(float)

    if f"{group}sampling_frequency" in arrays and not any(name.startswith(f"{group}scan/") for name in arrays):
        recording.refusal = "is channel data. Beamform it first, and keep the waves apart"
    if not any(name.startswith(f"{group}scan/") for name in arrays):
        return
    sector = bool(read("azimuth_axis").size)
    rows, columns = (read("depth_axis"), read("azimuth_axis")) if sector else (read("z_axis"), read("x_axis"))
    ends = recording.shape[0], recording.shape[-1]
    if len(rows) * len(columns) not in ends or len(recording.shape) > 4:
        recording.refusal = "has no linear or sector scan of its own size. Save it with one, or as a plain array"
        return
    apex = None
    if sector:
        origin = "origin" if read("origin/distance").size else "apex"
        distance, azimuth = (float(read(f"{origin}/{name}").sum()) for name in ("distance", "azimuth"))
        apex = distance * math.sin(azimuth), distance * math.cos(azimuth)
    grid = Grid.of(rows, columns, apex)
    # USTB runs depth fastest. pyuff-ustb's sectors do not, which the pixels' own positions show.
    across = read("z").shape == (len(rows) * len(columns),) and np.allclose(
        read("z"), grid.positions_m()[1].ravel(), 0, 1e-7
    )
    logical = recording.shape if ends[0] == len(rows) * len(columns) else recording.shape[::-1]
    _, channels, waves, *_ = (*logical, 1, 1, 1)
    axes = (PIXEL, *((APERTURE, UNUSED) if waves == 1 else (UNUSED, APERTURE)), FRAME)[: len(logical)]
    recording.axes = axes if ends[0] == len(rows) * len(columns) else axes[::-1]
    recording.pixels, recording.grid = (len(rows), len(columns), "C" if across else "F"), lambda *_: grid
    recording.name = group.rstrip("/")
    if not recording.is_complex:
        recording.refusal = "is real: an envelope or RF. A2A needs IQ, with its phase"
    elif channels == waves == 1:
        recording.refusal = f"has one wave, so it is already compounded. {COMPOUNDED}: beamform on receive only"
    elif min(channels, waves) > 1:
        recording.refusal = f"keeps {channels} receive channels apart for each of {waves} waves. Sum the channels"
