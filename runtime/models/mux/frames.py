"""Finding the waveforms in a user's file, and reading them one frame at a time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.readers.array_like import Array, verify
from usct_edge.runtime.readers.arrays import describe, distinct, open_arrays


def frame_shapes(geometry: Geometry) -> list[tuple[int, ...]]:
    """Return the accepted shapes of one frame: by channel, by path, and by element as in OpenPros's HDF5 release."""
    paths, sources, samples, receivers = geometry.frame_shape
    return [(paths * sources, samples, receivers), geometry.frame_shape, (2 * sources, samples, 2 * receivers, 1)]


def expected(geometry: Geometry) -> str:
    """Describe the usual frame shapes and their axes, for error messages."""
    by_channel, by_path, _ = frame_shapes(geometry)
    return f"{by_channel} as (channel, time, receiver) or {by_path} as (path, source, time, receiver)"


def by_path(frame: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    """Convert a frame in any of the `frame_shapes` to (path, source, time, receiver)."""
    if frame.shape != frame_shapes(geometry)[2]:
        return frame.reshape(geometry.frame_shape)
    _, sources, samples, receivers = geometry.frame_shape
    elements = frame.reshape(2, sources, samples, 2, receivers)
    return np.stack([elements[fires, :, :, listens] for fires, listens in geometry.path_probes])


def holding(arrays: Mapping[str, Array], shapes: list[tuple[int, ...]]) -> list[str]:
    """Return the names of the arrays that have one of the `shapes`, with or without an extra leading axis."""
    return [name for name, array in arrays.items() if _fit(array.shape, shapes) or _fit(array.shape[1:], shapes)]


def _fit(stored: tuple[int, ...], shapes: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    """Return the one of `shapes` that equals `stored`, apart from extra trailing axes of length 1, or None."""
    return next((shape for shape in shapes if stored == shape + (1,) * (len(stored) - len(shape))), None)


class Stack:
    """A sequence view of an array that holds either one item of an accepted shape, or a stack of such items."""

    grid = None

    def __init__(self, path: Path, array: Array, shapes: list[tuple[int, ...]]) -> None:
        self.path = path
        self.array = array
        self.single = _fit(array.shape, shapes) is not None
        stored = array.shape if self.single else array.shape[1:]
        self.item_shape = stored if stored in shapes else _fit(stored, shapes) or stored

    def __len__(self) -> int:
        return 1 if self.single else self.array.shape[0]

    def __getitem__(self, index: int) -> NDArray[Any]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        with reading(self.path, "an array"):
            return np.asarray(self.array[... if self.single else index]).reshape(self.item_shape)


@contextmanager
def open_frames(path: Path, geometry: Geometry, key: str | None = None) -> Iterator[Stack]:
    """Open the waveform frames in a file. `key` names the array if the file has several of the right shape."""
    with ExitStack() as opened:
        with reading(path, "waveforms"):
            arrays = opened.enter_context(open_arrays(path))
            frames = Stack(path, _chosen(path, arrays, geometry, key), frame_shapes(geometry))
            if not len(frames):
                raise UsctError(f"{path} holds no frames: its shape is {frames.array.shape}. Save it again.")
            verify(frames.array)
        yield frames


def _chosen(path: Path, arrays: Mapping[str, Array], geometry: Geometry, key: str | None) -> Array:
    """Return the array named `key`, or else the only one that has the shape of waveforms."""
    names = holding(arrays, frame_shapes(geometry))
    if not names:
        raise UsctError(
            f"{path} holds {describe(arrays)}, but this model takes {expected(geometry)}, with one more leading "
            "axis for many frames. Put the axes in that order, or train a model for this geometry."
        )
    if key is not None and names != [""]:
        if key not in names:
            raise UsctError(f"{path} has no waveforms named {key!r}. Pass --key with one of: {', '.join(names)}.")
        return arrays[key]
    if len(names := distinct(arrays, names)) > 1:
        raise UsctError(f"{path} holds several sets of waveforms. Pass --key with one of: {', '.join(names)}.")
    return arrays[names[0]]
