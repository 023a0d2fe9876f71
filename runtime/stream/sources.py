"""Frames from files and from a stream. One that cannot be read is a rejected job, and never stops the rest."""

import io
import math
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Event

import numpy as np

from usct_edge.runtime import npy
from usct_edge.runtime.engine import Engine
from usct_edge.runtime.errors import FrameError, UsctError
from usct_edge.runtime.job import Job
from usct_edge.runtime.selection import Opener

STANDARD_INPUT = "stdin"
LONGEST_LAG_S = 0.25


def from_file(path: Path, open: Opener, expect: Callable[[int], None] = lambda frames: None) -> Iterator[Job]:
    """`expect` is told how many frames there are."""
    try:
        with open(path) as frames:
            expect(len(frames))
            for index in range(len(frames)):
                job = Job(path.name, index, grid=frames.grid, recording=path.name if len(frames) > 1 else "")
                try:
                    job.frame = frames[index]
                except UsctError as error:
                    job.reject(_without_folder(error, path))
                else:
                    if job.frame.flags.c_contiguous:  # A mapped frame is read now, and not while the engine waits.
                        job.frame.reshape(-1)[:: mmap.PAGESIZE // job.frame.itemsize or 1].copy()
                yield job
    except UsctError as error:
        yield Job(path.name, None).reject(_without_folder(error, path))


def _without_folder(error: UsctError, path: Path) -> UsctError:
    """A log says the same wherever its input lay."""
    return UsctError(str(error).replace(str(path), path.name))


def standard_input() -> io.BufferedReader:
    """Not sys.stdin, whose lock a waiting reader would hold while Python shuts down."""
    if os.isatty(0):
        raise UsctError("--input - reads .npy frames from a pipe, and this is a terminal. Pipe them in.")
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # It may be no pipe. One of the usual 64 KB wakes us 400 times a frame.
            fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, 1 << 20)
    return io.BufferedReader(io.FileIO(0, closefd=False))


def from_stream(stream: io.BufferedReader, engine: Engine) -> Iterator[Job]:
    """One .npy after another, each a frame or a stack of them. Nothing can be found past one that is damaged."""
    numbers = count()
    if not stream.peek(1):
        raise UsctError("Standard input ended with no frame. Check the program that should be sending them.")
    try:
        while stream.peek(1):
            header = npy.frame_header(stream)
            if not engine.is_stack(header.shape, header.dtype):
                frames = iter([npy.read_values(stream, header)])
            elif header.fortran_order:
                frames = iter(npy.read_values(stream, header))
            else:
                frames = (
                    npy.read_values(stream, header._replace(shape=header.shape[1:])) for _ in range(header.shape[0])
                )
            for frame in frames:
                yield Job(STANDARD_INPUT, next(numbers), frame, recording=STANDARD_INPUT)
    except FrameError as error:
        yield Job(STANDARD_INPUT, next(numbers)).reject(FrameError(f"{error} The rest of the stream was not read."))


def timed(jobs: Iterable[Job], rate_hz: float) -> Iterator[Job]:
    """As acquired at this rate."""
    for number, job in enumerate(jobs):
        job.time_s = number / rate_hz
        yield job


def paced(jobs: Iterable[Job], stopping: Event) -> Iterator[Job]:
    """Each of the `timed` jobs once its time has come."""
    start = -math.inf
    for job in jobs:
        assert job.time_s is not None
        # After a pause in the source, such as between two watched files, the frames that are late are not rushed.
        if start + job.time_s < time.monotonic() - LONGEST_LAG_S:
            start = time.monotonic() - job.time_s
        if stopping.wait(start + job.time_s - time.monotonic()):
            return
        yield job


def as_live(jobs: Iterable[Job]) -> Iterator[Job]:
    for job in jobs:
        job.live, job.arrived = True, time.monotonic()
        job.time_s = job.arrived if job.time_s is None else job.time_s
        yield job


def owned(job: Job) -> Job:
    """With a frame of its own. Reading a mapped one, after its file has been cut, would crash the process."""
    if job.frame is not None and not job.frame.flags.owndata:
        job.frame = np.array(job.frame)
    return job
