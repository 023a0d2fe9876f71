"""Each probe's latest updates, in one SQLite file: a change is whole or absent, after a kill or a power cut."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.probes.update import Update

FILE, FORMAT_VERSION = "probes.sqlite", 1
MOST_KEPT = 20  # for each probe and network
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS updates (
    number INTEGER PRIMARY KEY, probe TEXT, base TEXT, weights TEXT, accepted TEXT, rolled_back INTEGER, content BLOB
);
CREATE TABLE IF NOT EXISTS holds (probe TEXT PRIMARY KEY);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def default_folder() -> Path:
    from platformdirs import user_state_path

    return user_state_path("usct-edge", appauthor=False)


class StoreError(UsctError):
    pass


class Entry(msgspec.Struct):
    weights: str
    accepted: str  # when, in UTC
    rolled_back: bool


class Store:
    """It shows only the updates that were fitted with the `base` network. Any others stay as they are."""

    def __init__(self, folder: Path, base: str) -> None:
        self.path, self.base = folder / FILE, base

    def history(self, probe: str) -> list[Entry]:
        """The newest first."""
        query = "SELECT weights, accepted, rolled_back FROM updates WHERE probe = ? AND base = ? ORDER BY number DESC"
        with self._opened() as database:
            return [Entry(name, at, bool(gone)) for name, at, gone in database.execute(query, (probe, self.base))]

    def content(self, weights: str) -> bytes:
        with self._opened() as database:
            row = database.execute("SELECT content FROM updates WHERE weights = ?", (weights,)).fetchone()
        return row[0] if row else b""

    def add(self, weights: str, update: Update, content: bytes) -> None:
        now, mine = datetime.now(timezone.utc).isoformat(timespec="seconds"), (update.probe, self.base)
        with self._opened() as database:
            database.execute("DELETE FROM updates WHERE weights = ?", (weights,))
            database.execute("INSERT INTO updates VALUES (NULL, ?, ?, ?, ?, 0, ?)", (*mine, weights, now, content))
            database.execute(
                "DELETE FROM updates WHERE number IN "
                "(SELECT number FROM updates WHERE probe = ? AND base = ? ORDER BY number DESC LIMIT -1 OFFSET ?)",
                (*mine, MOST_KEPT),
            )

    def roll_back(self, probe: str, weights: str) -> None:
        with self._opened() as database:
            database.execute("UPDATE updates SET rolled_back = 1 WHERE weights = ?", (weights,))
            database.execute("INSERT OR IGNORE INTO holds VALUES (?)", (probe,))

    def is_held(self, probe: str) -> bool:
        with self._opened() as database:
            return database.execute("SELECT 1 FROM holds WHERE probe = ?", (probe,)).fetchone() is not None

    def resume(self, probe: str) -> None:
        with self._opened() as database:
            database.execute("DELETE FROM holds WHERE probe = ?", (probe,))

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """For one transaction, in any thread."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path)) as database, database:
                if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                    raise StoreError(f"{self.path} is of a later release (format {version}). Upgrade usct-edge.")
                if not version:
                    database.executescript(SCHEMA)
                yield database
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"The probe store {self.path} cannot be used: {error}. Check the free space and its permissions, or "
                "move it away to start afresh."
            ) from error
