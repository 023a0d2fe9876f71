"""Folder watching: each frame of each file is taken once, when the file's writer has finished."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.faults import Code, Fault
from usct_edge.runtime.core.manifest import sha256
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.readers.arrays import is_array_file
from usct_edge.runtime.readers.frames import counting_order
from usct_edge.runtime.readers.selection import Opener
from usct_edge.runtime.stream.journal import Journal
from usct_edge.runtime.stream.sources import from_file

POLL_INTERVAL_S = 0.1
# A file is taken once it has been unchanged for this long:
CLOSED_S = 0.5  # if no process is writing it
UNKNOWN_S = 5.0  # if the system cannot say whether a process is writing it
UNREADABLE_S = 10.0  # if it cannot be read
FORGET_EVERY_S = 86_400.0
CHECKSUM_PARTS = 256
REPLACED = Fault(
    Code.OVERTAKEN, "The file was replaced or removed before it had been read.", "Give each file a name of its own."
)


class Stamp(NamedTuple):
    """What tells one version of a file from the next."""

    inode: int
    size: int  # in bytes
    modified_ns: int

    def __str__(self) -> str:
        return f"{self.size} {self.modified_ns}"  # Inode numbers may change when a disk is mounted again.


class Watcher:
    """It yields the frames of a folder's array files, the existing ones first, until `stopping` is set.

    A file that changes is read again, and only its new or changed frames are yielded.
    """

    def __init__(self, folder: Path, open: Opener, journal: Journal, stopping: Event) -> None:
        self.folder = folder
        self.open = open
        self.journal = journal
        self.stopping = stopping
        self._taken: dict[str, Stamp] = {}
        self._first_seen: dict[tuple[str, Stamp], float] = {}  # for the versions that have not been taken
        self._closed: dict[str, Stamp] = {}  # those of them that were seen with no writer
        self._warn = lru_cache(maxsize=1)(logging.getLogger(__name__).warning)  # It suppresses consecutive repeats.

    def __iter__(self) -> Iterator[Frame]:
        pause_s, forget_at = 0.0, 0.0
        while not self.stopping.wait(pause_s):
            began = time.monotonic()
            pause_s = POLL_INTERVAL_S
            try:
                stamps = _stamps(self.folder)
            except OSError as error:
                self._warn(f"The watched folder cannot be read, and is being waited for: {error}")
                continue
            pause_s = max(pause_s, 10 * (time.monotonic() - began))  # Scanning uses at most a tenth of a core.
            if stamps and began >= forget_at:  # An empty folder may be a disk that is not mounted yet.
                self.journal.forget_all_but(stamps)
                forget_at = began + FORGET_EVERY_S
            yield from (Frame(name, None, fault=REPLACED) for name in self._lost(stamps))
            yield from self._new_frames(stamps, began)

    def _lost(self, stamps: dict[str, Stamp]) -> Iterator[str]:
        """Yield the names of complete files that went unread. A file that grew was appended to, and lost nothing."""
        changed = {name: stamp for name, stamp in self._closed.items() if stamps.get(name) != stamp}
        present = set(stamps.values()) if changed else set()
        for name, stamp in changed.items():
            del self._closed[name]
            now = stamps.get(name)
            has_grown = now is not None and now.inode == stamp.inode and now.size > stamp.size
            if not (has_grown or stamp in present):
                yield name

    def _new_frames(self, stamps: dict[str, Stamp], now: float) -> Iterator[Frame]:
        due = self.journal.due_retries()
        self._taken = {name: at for name, at in self._taken.items() if stamps.get(name) == at and name not in due}
        self._first_seen = {key: self._first_seen.get(key, now) for key in stamps.items() if key[0] not in self._taken}
        waiting = []
        for name, stamp in sorted(self._first_seen, key=lambda key: counting_order(Path(key[0]))):
            path = self.folder / name
            if not is_array_file(path):
                self._taken[name] = stamp
                if not (name.startswith(".") or path.is_dir()):
                    self._warn(f"Leaving out files of other types, such as *{path.suffix}.")
            elif self.journal.is_done(name, str(stamp)):
                self._taken[name] = stamp
            else:
                waiting.append((path, stamp))
                if name not in self._closed and stamp.size and _is_closed(path, now - self._first_seen[name, stamp]):
                    self._closed[name] = stamp
        for path, stamp in waiting:
            if _is_finished(path, stamp, now - self._first_seen[path.name, stamp], self.open):
                yield from self._read(path, stamp)

    def _read(self, path: Path, stamp: Stamp) -> Iterator[Frame]:
        for frame in from_file(path, self.open):
            checksum = _checksum(frame, stamp)
            if not _is_unchanged(path, stamp):
                return  # What was read may be half written. The file is read again when it has settled.
            if self.journal.admit(path.name, frame.index, checksum):
                yield replace(frame, checksum=checksum)
        self.journal.end_file(path.name, str(stamp))
        self._taken[path.name] = stamp
        self._closed.pop(path.name, None)


def _checksum(frame: Frame, stamp: Stamp) -> str:
    """Return a hash of sums over the frame's samples, which takes a tenth of the time of a hash of the samples."""
    if frame.fault is not None:
        return sha256(f"{stamp} {frame.fault}".encode())[:16]
    content = np.ascontiguousarray(frame.samples).reshape(-1).view(np.uint8)
    whole = len(content) - len(content) % (8 * CHECKSUM_PARTS)
    sums = content[:whole].view(np.uint64).reshape(CHECKSUM_PARTS, -1).sum(1)
    return sha256(sums.tobytes() + content[whole:].tobytes())[:16]


def _stamps(folder: Path) -> dict[str, Stamp]:
    stamps = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # The file was removed.
                stamps[entry.name] = _stamp(entry.stat())
    return stamps


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _is_unchanged(path: Path, stamp: Stamp) -> bool:
    try:
        return _stamp(path.stat()) == stamp
    except OSError:
        return False


def _is_closed(path: Path, unchanged_s: float) -> bool:
    writing = _is_being_written(path)
    return unchanged_s > 0 if writing is None else not writing


def _is_finished(path: Path, stamp: Stamp, unchanged_s: float, open: Opener) -> bool:
    if unchanged_s < CLOSED_S or not _is_unchanged(path, stamp):
        return False
    if (writing := _is_being_written(path)) or (writing is None and unchanged_s < UNKNOWN_S):
        return False
    with suppress(UsctError), open(path):
        return True
    return unchanged_s >= UNREADABLE_S


def _is_being_written(path: Path) -> bool | None:
    """Return whether a process is writing the file, or None if the system cannot say.

    Linux refuses a read lease while a file is open or memory-mapped for writing.
    """
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        with path.open("rb") as file:
            # A writer that opens it during the lease would otherwise send us SIGIO, which ends a process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False
