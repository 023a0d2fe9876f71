"""Each probe's latest updates and its hold. Every change is atomic, even after a kill or a power cut."""

import sqlite3
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from usct_edge.runtime.core.manifest import sha256
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.probes.acquisition import UNRECORDED
from usct_edge.runtime.probes.database import Database
from usct_edge.runtime.probes.database import StoreError as StoreError
from usct_edge.runtime.probes.update import Update, UpdateError

FILE = "probes.sqlite"
MAX_KEPT = 20  # updates for each probe, acquisition and fit
HELD = "Updates are held since a roll-back. To take them again: usct-edge rollback --resume"
OUTDATED = "The update was judged against weights that are no longer active. Fit it again."


def default_folder() -> Path:
    """Return the default folder of the probe store, in the user's state directory."""
    from platformdirs import user_state_path

    return user_state_path("usct-edge", appauthor=False)


class Entry(msgspec.Struct, frozen=True):
    """One stored update in a probe's history."""

    weights: str  # the update's SHA-256
    accepted: str  # the time of acceptance, in ISO 8601 and UTC
    rolled_back: bool
    acquisition: str


class Stored(NamedTuple):
    """What the store holds for one probe, at one moment."""

    revision: int | None = None  # None if nothing was read
    is_held: bool = False
    history: tuple[Entry, ...] = ()  # the updates of the engine's own fit, the newest first
    of_other_fits: int = 0  # the number of updates that improved other weights than the engine's own

    def history_at(self, acquisition: str) -> list[Entry]:
        """Return the updates for one acquisition, the newest first."""
        return [entry for entry in self.history if entry.acquisition == acquisition]


class Store:
    """The stored updates that improved one engine's own weights. All others are left unchanged.

    The `fit` is the SHA-256 of those adaptable weights, so all the files that were made from one checkpoint share it.
    """

    def __init__(self, folder: Path, model: Model[Any]) -> None:
        manifest = model.engine.manifest
        self.path = folder / FILE
        self.base = str(manifest.base_sha256)
        self.fit = sha256(msgspec.json.encode(sorted(manifest.adaptable.items())))
        self._model = model
        self._database = Database(self.path)

    def read(self, probe: str, known: Stored) -> Stored:
        """Return what is stored for a probe. If the store is unchanged, that is `known`, and costs one small query."""
        if self._database.revision() == known.revision:
            return known
        with self._database.reading() as connection:
            return self._stored(connection, probe)

    def content(self, weights: str) -> bytes:
        """Return the serialised update whose SHA-256 is `weights`, or empty bytes if there is none."""
        with self._database.reading() as connection:
            row = connection.execute("SELECT content FROM updates WHERE weights = ?", (weights,)).fetchone()
        return row[0] if row else b""

    def add(self, weights: str, update: Update, content: bytes, known: Stored) -> None:
        """Store an update as the newest for its probe and acquisition, and delete any beyond the newest MAX_KEPT.

        `weights` is the update's SHA-256, and `content` is the serialised update. Raises UpdateError if the probe is
        held, or if another service has changed those weights since `known`, against which the update was checked.
        """
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        owner = update.probe, self.base, self.fit, update.acquisition
        with self._database.writing() as connection:
            current = self._stored(connection, update.probe)
            if current.is_held:
                raise UpdateError(HELD)
            if current.history_at(update.acquisition) != known.history_at(update.acquisition):
                raise UpdateError(OUTDATED)
            connection.execute("DELETE FROM updates WHERE weights = ?", (weights,))
            connection.execute(
                "INSERT INTO updates (probe, base, fit, acquisition, weights, accepted, rolled_back, content) "
                "VALUES (?, ?, ?, ?, ?, ?, 0, ?)",
                (*owner, weights, now, content),
            )
            connection.execute(
                "DELETE FROM updates WHERE number IN (SELECT number FROM updates "
                "WHERE probe = ? AND base = ? AND fit = ? AND acquisition = ? ORDER BY number DESC LIMIT -1 OFFSET ?)",
                (*owner, MAX_KEPT),
            )

    def assign(self, entries: Iterable[Entry], acquisition: str) -> None:
        """Give an acquisition to those of these updates that have none yet."""
        with self._database.writing() as connection:
            connection.executemany(
                "UPDATE updates SET acquisition = ? WHERE weights = ? AND acquisition = ?",
                ((acquisition, entry.weights, UNRECORDED) for entry in entries),
            )

    def roll_back(self, probe: str, weights: Iterable[str]) -> None:
        """Mark the updates with these SHA-256s as rolled back, and put the probe's updates on hold."""
        with self._database.writing() as connection:
            connection.executemany("UPDATE updates SET rolled_back = 1 WHERE weights = ?", zip(weights))
            connection.execute("INSERT OR IGNORE INTO holds VALUES (?)", (probe,))

    def resume(self, probe: str) -> None:
        """End the hold on the probe's updates."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM holds WHERE probe = ?", (probe,))

    def _stored(self, connection: sqlite3.Connection, probe: str) -> Stored:
        (revision,) = connection.execute("SELECT token FROM revision").fetchone()
        is_held = connection.execute("SELECT 1 FROM holds WHERE probe = ?", (probe,)).fetchone() is not None
        rows = connection.execute(
            "SELECT weights, accepted, rolled_back, acquisition, base, fit, origin FROM updates WHERE probe = ? "
            "ORDER BY number DESC",
            (probe,),
        ).fetchall()
        history = tuple(
            Entry(weights, accepted, bool(rolled_back), acquisition)
            for weights, accepted, rolled_back, acquisition, base, fit, origin in rows
            if base == self.base and self._is_own_fit(fit, origin)
        )
        return Stored(revision, is_held, history, len(rows) - len(history))

    def _is_own_fit(self, fit: str | None, origin: str | None) -> bool:
        """Return whether an update improved the engine's own weights.

        An update of format 1 has no fit. It serves the file that it descends from, and the network's starting weights,
        from which every fit descends. It therefore never takes the place of another fit.
        """
        if fit is not None:
            return fit == self.fit
        return origin == self._model.engine.backend.digest or not self._model.is_fitted
