"""The files that appear in a folder, each once whoever is writing it has finished."""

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

LOOK_EVERY_S = 0.1
# How long a file must stay as it is: if nobody is writing it, if that cannot be known, and if it is unreadable.
CLOSED_S, UNKNOWN_S, UNREADABLE_S = 0.5, 5.0, 10.0

Stamp = tuple[int, int, int]


def finished_files(folder: Path, open: Opener, stopping: Event) -> Iterator[Path]:
    """Those that are there already come first. A file that changes afterwards is taken again."""
    taken: dict[str, Stamp] = {}
    seen: dict[tuple[str, Stamp], float] = {}  # since when
    pause_s, warn = 0.0, lru_cache(maxsize=1)(logging.getLogger(__name__).warning)  # never the same twice running
    while not stopping.wait(pause_s):
        began, pause_s = time.monotonic(), LOOK_EVERY_S
        try:
            stamps = _stamps(folder)
        except OSError as error:
            warn(f"The watched folder cannot be read, and is being waited for: {error}")
            continue
        pause_s = max(pause_s, 10 * (time.monotonic() - began))  # A crowded folder gets a tenth of a core.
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
            elif _finished(path, stamp, began - seen[name, stamp], open):
                taken[name] = stamp
                yield path


def _stamps(folder: Path) -> dict[str, Stamp]:
    stamps = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # It has gone.
                stamps[entry.name] = _stamp(entry.stat)
    return stamps


def _stamp(stat: Callable[[], os.stat_result]) -> Stamp:
    facts = stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def _finished(path: Path, stamp: Stamp, still_s: float, open: Opener) -> bool:
    try:
        if still_s < CLOSED_S or _stamp(path.stat) != stamp:
            return False
    except OSError:
        return False
    if (writing := _being_written(path)) or (writing is None and still_s < UNKNOWN_S):
        return False
    with suppress(UsctError), open(path):
        return True
    return still_s >= UNREADABLE_S


def _being_written(path: Path) -> bool | None:
    """None where the system will not say. Linux refuses a read lease while a file is open for writing, or so mapped."""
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
