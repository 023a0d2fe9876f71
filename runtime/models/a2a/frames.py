"""Choosing the IQ in a user's file, and reading it one frame at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.models.a2a import axes as layouts
from usct_edge.runtime.models.a2a.axes import APERTURE, FRAME, PART, UNUSED, X, Z
from usct_edge.runtime.models.a2a.checks import shape_fault
from usct_edge.runtime.models.a2a.discovery import CLEAN, recordings
from usct_edge.runtime.models.a2a.iq_array import PIXEL, Arrays, IqArray
from usct_edge.runtime.readers.array_like import verify
from usct_edge.runtime.readers.arrays import broken_links, describe, distinct, open_arrays


class IqFrames:
    """The frames of one IQ array, read on demand as complex (N, H, W). `grid` is None if the file has no grid."""

    def __init__(self, path: Path, recording: IqArray, axes: str | None) -> None:
        self.path = path
        self.recording = recording
        label = f"{recording.name} in {path}" if recording.name else str(path)
        paired = not recording.is_complex
        if recording.refusal and (axes is None or recording.axes is None or recording.pixels):
            raise UsctError(f"{label} {recording.refusal}.")
        if axes is not None and not recording.pixels:
            self.axes = layouts.parse_axes(axes, recording.shape, paired, label)
        else:
            self.axes = recording.axes or layouts.infer_axes(recording.shape, paired, label)
        sizes = dict(zip(self.axes, recording.shape, strict=True))
        height, width = recording.pixels[:2] if recording.pixels else (sizes[Z], sizes[X])
        self.count = sizes.get(FRAME, 1)
        self.shape = (sizes[APERTURE], height, width)
        if paired and PART not in self.axes:
            raise UsctError(f"{label} is real, with no Q beside it. Save both IData and QData.")
        if not self.count:
            raise UsctError(f"{label} holds no frames: its shape is {recording.shape}. Save it again.")
        if fault := shape_fault(self.shape):
            raise UsctError(f"{label}, of shape {recording.shape}, {fault.reason}")
        for part in recording.parts:
            verify(part)
        with reading(path, "IQ with a pixel grid", "Correct the grid, or if x comes before z, say so with --axes."):
            self.grid = recording.grid(height, width)
        self.order: Sequence[int] = range(self.count)
        if recording.newest is not None and (oldest := recording.newest + 1) < self.count:
            has_wrapped = self._read_stored(oldest).any()
            self.order = [*range(oldest, self.count), *range(oldest)] if has_wrapped else [*range(oldest)]

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> NDArray[Any]:
        """Return one frame. Indices follow the order of acquisition, even in a ring buffer."""
        return self._read_stored(self.order[index])

    def _read_stored(self, index: int) -> NDArray[Any]:
        with reading(self.path, "IQ"):
            parts = self.recording.read(tuple({FRAME: index, UNUSED: 0}.get(name, slice(None)) for name in self.axes))
        remaining_axes = [name for name in self.axes if name not in (FRAME, UNUSED)]
        order = [remaining_axes.index(name) for name in (PART, APERTURE, PIXEL, Z, X) if name in remaining_axes]
        parts = [part.transpose(order) for part in parts]
        if PART in remaining_axes:
            parts = list(parts[0])
        if self.recording.pixels:
            parts = [part.reshape(self.shape, order=self.recording.pixels[2]) for part in parts]  # type: ignore[call-overload]
        if len(parts) == 1:
            return parts[0]
        frame = np.empty(self.shape, np.result_type(parts[0].dtype, parts[1].dtype, np.complex64))
        frame.real, frame.imag = parts
        return frame


@contextmanager
def open_iq(path: str | PathLike[str], key: str | None = None, axes: str | None = None) -> Iterator[IqFrames]:
    """Open the IQ frames in a file.

    `key` names the array if the file has several. `axes` gives its axis order, such as "z,x,aperture,frame".
    """
    path = Path(path)
    with ExitStack() as opened:
        with reading(path, "IQ"):
            arrays = opened.enter_context(open_arrays(path))
            frames = IqFrames(path, _chosen(path, arrays, key), axes)
        yield frames


def _chosen(path: Path, arrays: Arrays, key: str | None) -> IqArray:
    """Return the IQ named `key`, or else the only array that could be sub-aperture IQ."""
    found = recordings(path, arrays)
    if key is not None and list(arrays) != [""]:
        found = [recording for recording in found if recording.name == key]
        if not found:
            raise UsctError(f"{path} has no IQ named {key!r}. It holds {describe(arrays)}. Pass --key with one.")
    elif broken_links(arrays) and not any(recording.could_be_iq for recording in found):
        found = []
    elif len(found) > 1:
        found = _likeliest(found, arrays)
    if not found:
        raise UsctError(f"{path} holds {describe(arrays)}, and so no IQ. A frame is complex, of shape (N, H, W).")
    if len(found) > 1:
        choices = ", ".join(f"{recording.name} {recording.shape}" for recording in found)
        raise UsctError(f"{path} holds several sets of IQ. Pass --key with one of: {choices}.")
    return found[0]


def _likeliest(found: list[IqArray], arrays: Arrays) -> list[IqArray]:
    """Return all the arrays that the user may have meant.

    If none can be used, return the most probable one, so that its fault can be reported.
    """
    aliases = arrays.keys() - distinct(arrays, arrays)
    found = [recording for recording in found if recording.name not in aliases] or found
    found = [recording for recording in found if recording.name.split("/")[-1] != CLEAN] or found
    usable = [recording for recording in found if recording.could_be_iq and not recording.refusal]
    # Beside a compounded B-mode buffer, a buffer with several pages is often a Doppler ensemble.
    buffers = [recording for recording in found if recording.is_buffer and recording.refusal]
    if usable or len(buffers) > 1:
        return sorted([*usable, *buffers], key=lambda recording: recording.name)
    return [
        max(found, key=lambda recording: (bool(recording.refusal), recording.is_complex, math.prod(recording.shape)))
    ]
