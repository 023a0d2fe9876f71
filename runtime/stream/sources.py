"""Frame sources for files and streams. A frame that cannot be read is yielded with a fault instead of raising."""

import io
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from threading import Event
from typing import Any

from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code, Fault
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.readers import npy
from usct_edge.runtime.readers.frames import Frames
from usct_edge.runtime.readers.selection import Opener

STANDARD_INPUT = "stdin"
LONGEST_LAG_S = 0.25


def from_file(path: Path, open: Opener, expect: Callable[[int], None] = lambda frames: None) -> Iterator[Frame]:
    """Yield each frame of a file. `expect` is first told how many there are.

    If the file changes meanwhile, one frame with a fault and no index stands for all the rest.
    """
    try:
        with open(path) as frames:
            expect(len(frames))
            opened = _status(path)
            for index in range(len(frames)):
                frame = _read(frames, index)
                now = _status(path)
                if opened and now and os.path.samestat(opened, now) and opened.st_mtime_ns != now.st_mtime_ns:
                    raise UsctError(f"{path} changed while frame {index} was being read. Run it when it is finished.")
                yield frame
    except UsctError as error:
        yield Frame(path.name, None, fault=_unreadable(error, path), recording=path.name, ends_recording=True)


def _read(frames: Frames, index: int) -> Frame:
    name, count = frames.path.name, len(frames)
    frame = Frame(name, index, grid=frames.grid, recording=name if count > 1 else "", ends_recording=index == count - 1)
    try:
        return replace(frame, samples=frames[index])
    except UsctError as error:
        return replace(frame, fault=_unreadable(error, frames.path))


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:  # It was moved away, and what is open can still be read.
        return None


def _unreadable(error: UsctError, path: Path) -> Fault:
    """Return the fault for a read error. It omits the folder, so that a log does not depend on the input's location."""
    return Fault(Code.UNREADABLE, str(error).replace(str(path), path.name))


def standard_input() -> io.BufferedReader:
    """Return a new binary reader of standard input. Raises UsctError if that is a terminal.

    sys.stdin is avoided, because a blocked reader would hold its lock while Python shuts down.
    """
    if os.isatty(0):
        raise UsctError("--input - reads .npy frames from a pipe, and this is a terminal. Pipe them in.")
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # The input may not be a pipe. A default 64 KB pipe needs 400 reads a frame.
            fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, 1 << 20)
    return io.BufferedReader(io.FileIO(0, closefd=False))


def from_stream(stream: io.BufferedReader, model: Model[Any]) -> Iterator[Frame]:
    """Yield the frames of concatenated .npy arrays, each of which is a frame or a stack of frames.

    A damaged array ends the stream, because the start of the next array cannot be found.
    """
    numbers = count()
    if not stream.peek(1):
        raise UsctError("Standard input ended with no frame. Check the program that should be sending them.")
    try:
        while stream.peek(1):
            header = npy.frame_header(stream)
            if not model.is_stack(header.shape, header.dtype):
                frames = iter([npy.read_values(stream, header)])
            elif header.fortran_order:
                frames = iter(npy.read_values(stream, header))
            else:
                frames = (
                    npy.read_values(stream, header._replace(shape=header.shape[1:])) for _ in range(header.shape[0])
                )
            for samples in frames:
                yield Frame(STANDARD_INPUT, next(numbers), samples, recording=STANDARD_INPUT)
    except FrameError as error:
        fault = error.fault._replace(problem=f"{error.fault.problem} The rest of the stream was not read.")
        yield Frame(STANDARD_INPUT, next(numbers), fault=fault)


def timed(frames: Iterable[Frame], rate_hz: float) -> Iterator[Frame]:
    """Give the frames the times that they would have if they were acquired at this rate."""
    return (replace(frame, time_s=number / rate_hz) for number, frame in enumerate(frames))


def paced(frames: Iterable[Frame], stopping: Event) -> Iterator[Frame]:
    """Yield each of the `timed` frames once its time has come."""
    start = -math.inf
    for frame in frames:
        assert frame.time_s is not None
        # After a pause in the source, such as between two watched files, the frames that are late are not rushed.
        if start + frame.time_s < time.monotonic() - LONGEST_LAG_S:
            start = time.monotonic() - frame.time_s
        if stopping.wait(start + frame.time_s - time.monotonic()):
            return
        yield frame


def as_live(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Mark each frame as having just arrived, and as one that a newer frame may overtake."""
    for frame in frames:
        now = time.monotonic()
        yield replace(frame, is_live=True, arrived=now, time_s=now if frame.time_s is None else frame.time_s)
