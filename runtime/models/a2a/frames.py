"""Choosing the IQ or the channel data in a user's file, and reading it one frame at a time."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.files import ChannelFrames, channels_in, open_channels
from usct_edge.runtime.channels.options import NO_OPTIONS, ChannelOptions
from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.models.a2a import axes as layouts
from usct_edge.runtime.models.a2a.axes import APERTURE, COMPOUNDED, FRAME, PART, UNUSED, X, Z
from usct_edge.runtime.models.a2a.checks import shape_fault
from usct_edge.runtime.models.a2a.discovery import CLEAN, recordings
from usct_edge.runtime.models.a2a.iq_array import PIXEL, Arrays, IqArray
from usct_edge.runtime.models.a2a.limits import MAX_APERTURES
from usct_edge.runtime.readers.array_like import verify
from usct_edge.runtime.readers.arrays import broken_links, describe, distinct, open_arrays

_warn_once = lru_cache(logging.getLogger(__name__).warning)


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
        if len(self.axes) - paired == 3 and sizes[APERTURE] > MAX_APERTURES and axes is None and not recording.axes:
            _warn_once(
                f"The {sizes[APERTURE]} images are taken as one frame's transmits, and grouped. If they are frames of "
                f"a cine, the result blurs them together: {COMPOUNDED}."
            )
        for part in recording.parts:
            verify(part)
        with reading(path, "IQ with a pixel grid", "Correct the grid, or if x comes before z, say so with --axes."):
            self.grid = recording.grid(height, width)
        self.order: Sequence[int] = range(self.count)
        if recording.newest is not None and (oldest := recording.newest + 1) < self.count:
            has_wrapped = self._read_stored(oldest).any()
            self.order = [*range(oldest, self.count), *range(oldest)] if has_wrapped else [*range(oldest)]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The (N, H, W) shape of a frame's images, as `ChannelFrames` also gives it."""
        return self.shape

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


Scan = IqFrames | ChannelFrames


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


@contextmanager
def open_scan(
    path: Path, key: str | None = None, axes: str | None = None, options: ChannelOptions = NO_OPTIONS
) -> Iterator[Scan]:
    """Open a file's sub-aperture IQ, or its channel data if it has no such IQ or if there are `options` for that."""
    with ExitStack() as opened:
        if options != NO_OPTIONS:
            yield opened.enter_context(open_channels(path, key, axes, options))
            return
        with reading(path, "IQ or channel data"):
            arrays = opened.enter_context(open_arrays(path))
            channels = None if _offers_iq(arrays, key) else channels_in(path, key, axes, options, opened)
        with reading(path, "IQ"):
            frames = channels or IqFrames(path, _chosen(path, arrays, key), axes)
        yield frames


def _offers_iq(arrays: Arrays, key: str | None) -> bool:
    usable = {recording.name for recording in recordings(arrays) if recording.could_be_iq and not recording.refusal}
    return bool(usable - {CLEAN} if key is None else usable & {key, ""})


def _chosen(path: Path, arrays: Arrays, key: str | None) -> IqArray:
    """Return the IQ named `key`, or else the only array that could be sub-aperture IQ."""
    found = recordings(arrays)
    if key is not None and list(arrays) != [""]:
        found = [recording for recording in found if recording.name == key]
        if not found:
            raise UsctError(f"{path} has no IQ named {key!r}. It holds {describe(arrays)}. Pass --key with one.")
    elif broken_links(arrays) and not any(recording.could_be_iq for recording in found):
        found = []
    elif len(found) > 1:
        found = _likeliest(found, arrays)
    if not found:
        raise UsctError(f"{path} holds {describe(arrays)}, and so no IQ or channel data. IQ is complex, of (N, H, W).")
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
