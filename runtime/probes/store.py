"""Each probe's latest updates, in one SQLite file. Every change is atomic, even after a kill or a power cut."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.probes.update import Update

FILE = "probes.sqlite"
FORMAT_VERSION = 1
MAX_KEPT = 20  # updates for each probe and base network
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
    """Return the default folder of the probe store, in the user's state directory."""
    from platformdirs import user_state_path

    return user_state_path("usct-edge", appauthor=False)


class StoreError(UsctError):
    """The probe store cannot be read or written."""


class Entry(msgspec.Struct):
    """One stored update in a probe's history."""

    weights: str  # the update's SHA-256
    accepted: str  # the time of acceptance, in ISO 8601 and UTC
    rolled_back: bool


class Store:
    """The stored updates that were fitted with the `base` network. Updates for other networks are left unchanged."""

    def __init__(self, folder: Path, base: str) -> None:
        self.path = folder / FILE
        self.base = base

    def history(self, probe: str) -> list[Entry]:
        """Return a probe's stored updates, the newest first."""
        query = "SELECT weights, accepted, rolled_back FROM updates WHERE probe = ? AND base = ? ORDER BY number DESC"
        with self._transaction() as database:
            return [
                Entry(weights, accepted, bool(rolled_back))
                for weights, accepted, rolled_back in database.execute(query, (probe, self.base))
            ]

    def content(self, weights: str) -> bytes:
        """Return the serialised update whose SHA-256 is `weights`, or empty bytes if there is none."""
        with self._transaction() as database:
            row = database.execute("SELECT content FROM updates WHERE weights = ?", (weights,)).fetchone()
        return row[0] if row else b""

    def add(self, weights: str, update: Update, content: bytes) -> None:
        """Store an update as its probe's newest, and delete any beyond the newest MAX_KEPT.

        `weights` is the update's SHA-256, and `content` is the serialised update.
        """
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        owner = (update.probe, self.base)
        with self._transaction() as database:
            database.execute("DELETE FROM updates WHERE weights = ?", (weights,))
            database.execute("INSERT INTO updates VALUES (NULL, ?, ?, ?, ?, 0, ?)", (*owner, weights, now, content))
            database.execute(
                "DELETE FROM updates WHERE number IN "
                "(SELECT number FROM updates WHERE probe = ? AND base = ? ORDER BY number DESC LIMIT -1 OFFSET ?)",
                (*owner, MAX_KEPT),
            )

    def roll_back(self, probe: str, weights: str) -> None:
        """Mark the update whose SHA-256 is `weights` as rolled back, and put the probe's updates on hold."""
        with self._transaction() as database:
            database.execute("UPDATE updates SET rolled_back = 1 WHERE weights = ?", (weights,))
            database.execute("INSERT OR IGNORE INTO holds VALUES (?)", (probe,))

    def is_held(self, probe: str) -> bool:
        """Return whether the probe's updates are on hold."""
        with self._transaction() as database:
            return database.execute("SELECT 1 FROM holds WHERE probe = ?", (probe,)).fetchone() is not None

    def resume(self, probe: str) -> None:
        """End the hold on the probe's updates."""
        with self._transaction() as database:
            database.execute("DELETE FROM holds WHERE probe = ?", (probe,))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a new connection for one transaction, so that any thread can use the store."""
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
