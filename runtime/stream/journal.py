"""The journal of a run that can be resumed: its next frame number, and which watched frames it has taken.

A frame counts as taken once its line is in the log. The journal is written just after that line, and catches up from
the log when it is opened, so a kill between the two loses nothing.
"""

import sqlite3
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.core.manifest import FORMAT_VERSION
from usct_edge.runtime.writers.rotation import Line, lines_after

JOURNAL = ".journal.sqlite"
RETRY_AFTER_S = 30.0  # for a frame whose result could not be saved
FORGET_AFTER_S = 30 * 86_400  # for a file that has left the watched folder
SCHEMA = f"""
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS progress (only INTEGER PRIMARY KEY, next_frame INTEGER);
CREATE TABLE IF NOT EXISTS frames (name TEXT, place INTEGER, checksum TEXT, taken REAL, PRIMARY KEY (name, place));
CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, stamp TEXT);
PRAGMA user_version = {FORMAT_VERSION};
"""


class Journal:
    """The watching thread and the writing thread share it. A `stamp` stands for one version of a file."""

    def __init__(self, folder: Path) -> None:
        self._lock = threading.Lock()
        self._pending: dict[str, dict[int, str]] = {}  # the checksums of frames in the pipeline, by name and index
        self._read: dict[str, str] = {}  # the stamps of files whose frames have all entered the pipeline
        self._retry_at: dict[str, float] = {}
        path = folder / JOURNAL
        with reading(path, "a run's journal", "Delete it. It is then made again from the log."):
            self._database = sqlite3.connect(path, check_same_thread=False)
            if (version := self._database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise UsctError(f"{path} was written by a later release (format {version}). Upgrade usct-edge.")
            self._database.executescript(SCHEMA)
            progress = self._database.execute("SELECT next_frame FROM progress").fetchone()
            self.next_frame: int = progress[0] if progress else 0
            with self._transaction():
                for line in lines_after(folder, self.next_frame - 1):
                    self._store(line)

    def is_done(self, name: str, stamp: str) -> bool:
        """Return whether every frame of this version of a file has been taken."""
        with self._lock:
            query = "SELECT 1 FROM files WHERE name = ? AND stamp = ?"
            return self._database.execute(query, (_key(name), stamp)).fetchone() is not None

    def admit(self, name: str, index: int | None, checksum: str) -> bool:
        """Return whether a frame is new. If it is, it is held as pending until `record` is given its line."""
        place = _place(index)
        with self._lock:
            self._read.pop(name, None)
            query = "SELECT checksum FROM frames WHERE name = ? AND place = ?"
            (taken,) = self._database.execute(query, (_key(name), place)).fetchone() or (None,)
            if self._pending.get(name, {}).get(place, taken) == checksum:
                return False
            self._pending.setdefault(name, {})[place] = checksum
            return True

    def end_file(self, name: str, stamp: str) -> None:
        """Note that all the frames of this version of a file have been offered to `admit`."""
        # If the disk is full, the file is only read once more after a restart.
        with suppress(sqlite3.OperationalError), self._transaction():
            self._read[name] = stamp
            self._store_finished_files()

    def record(self, line: Line) -> None:
        """Store a frame whose line has just been logged. It counts as taken if that line has a `checksum`.

        A pending frame that was not taken puts its file among the `due_retries`.
        """
        name = line["source"]
        with self._transaction():
            was_pending = self._pending.get(name, {}).pop(_place(line["index"]), None) is not None
            if not self._pending.get(name):
                self._pending.pop(name, None)
            if was_pending and "checksum" not in line:
                self._retry_at.setdefault(name, time.monotonic() + RETRY_AFTER_S)
            self._store(line)
            self._store_finished_files()

    def due_retries(self) -> list[str]:
        """Return the names of the files that are to be read again now."""
        with self._lock:
            due = [name for name, at in self._retry_at.items() if at <= time.monotonic()]
            for name in due:
                del self._retry_at[name]
                self._read.pop(name, None)
            return due

    def forget_all_but(self, present: Collection[str]) -> None:
        """Forget the files that were taken long ago and are no longer `present`, so that the journal stays bounded."""
        with suppress(sqlite3.OperationalError), self._transaction():
            query = "SELECT name FROM frames GROUP BY name HAVING max(taken) < ?"
            gone = set(self._database.execute(query, (time.time() - FORGET_AFTER_S,))) - {(_key(n),) for n in present}
            for table in ("frames", "files"):
                self._database.executemany(f"DELETE FROM {table} WHERE name = ?", gone)

    def close(self) -> None:
        """Close the database."""
        with self._lock:
            self._database.close()

    def _store(self, line: Line) -> None:
        self.next_frame = line["frame"] + 1
        self._database.execute("REPLACE INTO progress VALUES (0, ?)", (self.next_frame,))
        if "checksum" in line:
            row = _key(line["source"]), _place(line["index"]), line["checksum"], time.time()
            self._database.execute("REPLACE INTO frames VALUES (?, ?, ?, ?)", row)

    def _store_finished_files(self) -> None:
        for name in self._read.keys() - self._pending.keys():
            stamp = self._read.pop(name)
            if name not in self._retry_at:
                self._database.execute("REPLACE INTO files VALUES (?, ?)", (_key(name), stamp))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._database:
            yield


def _key(name: str) -> str:
    """SQLite takes only valid Unicode, which a file's name need not be."""
    return ascii(name)


def _place(index: int | None) -> int:
    return -1 if index is None else index
