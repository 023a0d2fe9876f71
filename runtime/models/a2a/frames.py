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
from usct_edge.runtime.models.a2a import axes as named
from usct_edge.runtime.models.a2a.axes import APERTURE, FRAME, PART, UNUSED, X, Z
from usct_edge.runtime.models.a2a.checks import shape_fault
from usct_edge.runtime.models.a2a.discovery import CLEAN, recordings
from usct_edge.runtime.models.a2a.iq_array import PIXEL, IqArray
from usct_edge.runtime.readers.arrays import describe, open_arrays


class IqFrames:
    """Each frame is complex, (N, H, W). `grid` is None where the file gives none."""

    def __init__(self, path: Path, recording: IqArray, axes: str | None) -> None:
        self.path, self.recording = path, recording
        label, paired = f"{recording.name} in {path}" if recording.name else str(path), not recording.is_complex
        if recording.refusal and (axes is None or recording.axes is None or recording.pixels):
            raise UsctError(f"{label} {recording.refusal}.")
        if axes is not None and not recording.pixels:
            self.axes = named.stated(axes, recording.shape, paired, label)
        else:
            self.axes = recording.axes or named.inferred(recording.shape, paired, label)
        sizes = dict(zip(self.axes, recording.shape, strict=True))
        height, width = recording.pixels[:2] if recording.pixels else (sizes[Z], sizes[X])
        self.count, self.shape = sizes.get(FRAME, 1), (sizes[APERTURE], height, width)
        if paired and PART not in self.axes:
            raise UsctError(f"{label} is real, with no Q beside it. Save both IData and QData.")
        if not self.count:
            raise UsctError(f"{label} holds no frames: its shape is {recording.shape}. Save it again.")
        if fault := shape_fault(self.shape):
            raise UsctError(f"{label}, of shape {recording.shape}, {fault.reason}")
        with reading(path, "IQ with a pixel grid", "Mend the grid, or if x comes before z, say so with --axes."):
            self.grid = recording.grid(height, width)
        self.order: Sequence[int] = range(self.count)
        if recording.newest is not None and (oldest := recording.newest + 1) < self.count:
            has_wrapped = self._stored(oldest).any()
            self.order = [*range(oldest, self.count)] * bool(has_wrapped) + [*range(oldest)]

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> NDArray[Any]:
        """In the order in which they were acquired."""
        return self._stored(self.order[index])

    def _stored(self, index: int) -> NDArray[Any]:
        with reading(self.path, "IQ"):
            parts = self.recording.read(tuple({FRAME: index, UNUSED: 0}.get(name, slice(None)) for name in self.axes))
        left = [name for name in self.axes if name not in (FRAME, UNUSED)]
        order = [left.index(name) for name in (PART, APERTURE, PIXEL, Z, X) if name in left]
        parts = [part.transpose(order) for part in parts]
        if PART in left:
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
    """`key` names the array where a file has several, and `axes` gives its order, such as "z,x,aperture,frame"."""
    path = Path(path)
    with ExitStack() as opened:
        with reading(path, "IQ"):
            arrays = opened.enter_context(open_arrays(path))
            found = recordings(path, arrays)
        if key is not None and list(arrays) != [""]:
            found = [recording for recording in found if recording.name == key]
            if not found:
                raise UsctError(f"{path} has no IQ named {key!r}. It holds {describe(arrays)}. Pass --key with one.")
        elif len(found) > 1:
            found = _likeliest(found)
        if not found:
            raise UsctError(f"{path} holds {describe(arrays)}, and so no IQ. A frame is complex, of shape (N, H, W).")
        if len(found) > 1:
            choices = ", ".join(f"{recording.name} {recording.shape}" for recording in found)
            raise UsctError(f"{path} holds several sets of IQ. Pass --key with one of: {choices}.")
        yield IqFrames(path, found[0], axes)


def _likeliest(found: list[IqArray]) -> list[IqArray]:
    """All that could be sub-aperture IQ. Failing that, the one that was probably meant, whose fault is then given."""
    found = [recording for recording in found if recording.name.split("/")[-1] != CLEAN]
    possible = [
        r
        for r in found
        if not r.refusal and (r.pixels or (len(r.shape) > 2 if r.is_complex else len(r.shape) > 3 and 2 in r.shape))
    ]
    return possible or [max(found, key=lambda r: (bool(r.refusal), r.is_complex, math.prod(r.shape)))]
