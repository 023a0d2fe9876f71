"""Folder watching: each new file is reported once its writer has finished."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from threading import Event

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.readers.arrays import is_array_file
from usct_edge.runtime.readers.frames import counting_order
from usct_edge.runtime.readers.selection import Opener

POLL_INTERVAL_S = 0.1
# A file is taken once it has been unchanged for this long:
CLOSED_S = 0.5  # if no process is writing it
UNKNOWN_S = 5.0  # if the system cannot say whether a process is writing it
UNREADABLE_S = 10.0  # if it cannot be read

Stamp = tuple[int, int, int]  # inode, size in bytes, and modification time in ns


def finished_files(folder: Path, open: Opener, stopping: Event) -> Iterator[Path]:
    """Yield each completely written array file in a folder, until `stopping` is set.

    Files that already exist come first. A file that changes later is yielded again.
    """
    taken: dict[str, Stamp] = {}
    seen: dict[tuple[str, Stamp], float] = {}  # when each version of a file was first seen
    pause_s = 0.0
    warn = lru_cache(maxsize=1)(logging.getLogger(__name__).warning)  # The cache suppresses consecutive repeats.
    while not stopping.wait(pause_s):
        began = time.monotonic()
        pause_s = POLL_INTERVAL_S
        try:
            stamps = _stamps(folder)
        except OSError as error:
            warn(f"The watched folder cannot be read, and is being waited for: {error}")
            continue
        pause_s = max(pause_s, 10 * (time.monotonic() - began))  # Scanning uses at most a tenth of a core.
        for name, stamp in seen:
            if name not in taken and name in stamps and stamps[name][0] != stamp[0]:
                warn(f"{name} was replaced before it could be taken. Give each file a name of its own.")
        taken = {name: stamp for name, stamp in taken.items() if stamps.get(name) == stamp}
        seen = {key: seen.get(key, began) for key in stamps.items() if key[0] not in taken}
        for name, stamp in sorted(seen, key=lambda key: counting_order(Path(key[0]))):
            if not is_array_file(path := folder / name):
                taken[name] = stamp
                if not (name.startswith(".") or path.is_dir()):
                    warn(f"Leaving out files of other types, such as *{path.suffix}.")
            elif _is_finished(path, stamp, began - seen[name, stamp], open):
                taken[name] = stamp
                yield path


def _stamps(folder: Path) -> dict[str, Stamp]:
    stamps = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # The file was removed.
                stamps[entry.name] = _stamp(entry.stat)
    return stamps


def _stamp(stat: Callable[[], os.stat_result]) -> Stamp:
    status = stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_finished(path: Path, stamp: Stamp, unchanged_s: float, open: Opener) -> bool:
    try:
        if unchanged_s < CLOSED_S or _stamp(path.stat) != stamp:
            return False
    except OSError:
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
