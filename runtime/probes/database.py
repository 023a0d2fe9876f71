"""The probe store's SQLite file: its format, the migration from earlier formats, and connections for any thread.

The file is in WAL mode, so a reader never waits for a writer, whether that is another thread or another service.
"""

import sqlite3
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.probes.acquisition import UNRECORDED
from usct_edge.runtime.probes.update import UpdateError, unsealed

WAL_TRIES = 100
WAL_RETRY_S = 0.01

_Pool = deque[tuple[int | None, sqlite3.Connection]]  # idle connections, each with the inode of its file


class StoreError(UsctError):
    """The probe store cannot be read or written."""


def _create_format_1(connection: sqlite3.Connection) -> None:
    connection.execute(
        "CREATE TABLE updates (number INTEGER PRIMARY KEY, probe TEXT, base TEXT, weights TEXT, accepted TEXT, "
        "rolled_back INTEGER, content BLOB)"
    )
    connection.execute("CREATE TABLE holds (probe TEXT PRIMARY KEY)")


def _migrate_to_format_2(connection: sqlite3.Connection) -> None:
    """Add each update's acquisition and fit, and the revision.

    Format 1 recorded neither. In place of a fit, its updates get an `origin`, which is the parent of their oldest
    stored ancestor. That is the digest of an engine's file, unless an older ancestor was deleted.
    """
    connection.execute(f"ALTER TABLE updates ADD COLUMN acquisition TEXT NOT NULL DEFAULT '{UNRECORDED}'")
    connection.execute("ALTER TABLE updates ADD COLUMN fit TEXT")
    connection.execute("ALTER TABLE updates ADD COLUMN origin TEXT")
    connection.execute("CREATE TABLE revision AS SELECT random() AS token")
    origins: dict[str, str] = {}
    for weights, content in connection.execute("SELECT weights, content FROM updates ORDER BY number"):
        with suppress(UpdateError):  # A damaged update is kept, and is reported when it is loaded.
            parent = unsealed(content)[1].parent
            origins[weights] = origins.get(parent, parent)
    connection.executemany(
        "UPDATE updates SET origin = ? WHERE weights = ?", zip(origins.values(), origins, strict=True)
    )


MIGRATIONS = _create_format_1, _migrate_to_format_2  # Each takes a file from the format of its index to the next.
FORMAT_VERSION = len(MIGRATIONS)


class Database:
    """A pool of connections to the file. No two threads share a connection, so neither waits for the other's I/O."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._idle: _Pool = deque()
        weakref.finalize(self, _close_all, self._idle)

    def revision(self) -> int:
        """Return a number that is different after every change to the file, by any process."""
        with self._connection() as connection:
            return int(connection.execute("SELECT token FROM revision").fetchall()[0][0])

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that sees one state of the file throughout the block."""
        with self._connection() as connection, connection:
            connection.execute("BEGIN")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that is the file's only writer, and commit if the block succeeds."""
        with self._connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            self._known_version(connection)
            yield connection
            connection.execute("UPDATE revision SET token = random()")

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = self._reused() or self._opened()
            inode = self._inode()
            try:
                yield connection
            except BaseException:
                connection.close()
                raise
            self._idle.append((inode, connection))
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"The probe store {self.path} cannot be used: {error}. Check the free space and its permissions, or "
                "stop its services and move it away to start afresh."
            ) from error

    def _inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except FileNotFoundError:
            return None

    def _reused(self) -> sqlite3.Connection | None:
        """Take an idle connection, and close any whose file has been deleted or replaced."""
        with suppress(IndexError):
            while True:
                inode, connection = self._idle.pop()
                if inode is not None and inode == self._inode():
                    return connection
                connection.close()
        return None

    def _opened(self) -> sqlite3.Connection:
        """Open a connection, and create or migrate the file in one transaction, which a kill leaves undone."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA wal_autocheckpoint = 1")  # The main file then stays up to date.
            version = self._known_version(connection)
            _use_wal(connection)
            if version < FORMAT_VERSION:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    # The version is read again, because another service may have migrated the file meanwhile.
                    for migrate in MIGRATIONS[self._known_version(connection) :]:
                        migrate(connection)
                    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            on_failure.pop_all()
        return connection

    def _known_version(self, connection: sqlite3.Connection) -> int:
        """Return the file's format version. Raises StoreError if a later release wrote it."""
        if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
            raise StoreError(f"{self.path} is of a later release (format {version}). Upgrade usct-edge.")
        return int(version)


def _use_wal(connection: sqlite3.Connection) -> None:
    """Put the file in WAL mode. If two services do that at once, SQLite refuses one without waiting, so it retries."""
    for tries_left in reversed(range(WAL_TRIES)):
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or not tries_left:
                raise
            time.sleep(WAL_RETRY_S)


def _close_all(pool: _Pool) -> None:
    for _, connection in pool:
        connection.close()
