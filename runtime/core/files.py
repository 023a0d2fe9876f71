"""File helpers: TOML settings, atomic writes, and checks that prevent accidental overwriting."""

import os
import sys
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from usct_edge.runtime.core.errors import UsctError, reading

Settings = TypeVar("Settings")
PARTIAL = ".partial"


def read_toml(path: Path, kind: type[Settings], name: str, remedy: str) -> Settings:
    """Decode a TOML file as the type `kind`. The error for a bad file calls it `name` and gives the `remedy`."""
    with reading(path, name, remedy):
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError("it is not in UTF-8, which TOML requires. Save it again with that encoding") from error
        if not (settings := msgspec.toml.decode(text)):
            raise ValueError("it is empty, or has only comments. To use the defaults, give no file")
        return msgspec.convert(settings, kind)


def _lock(descriptor: int) -> bool:
    """Try to lock an open file until it is closed, without waiting. Return False where the system has no such locks.

    Raises BlockingIOError if another holds the lock. The system frees the lock of a process that is killed.
    """
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@contextmanager
def _locked_partial(folder: Path) -> Iterator[IO[bytes]]:
    """Yield a stream to a new hidden .partial file, which stays locked even if the block closes the stream.

    The file is deleted afterwards, unless the block has renamed it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    while True:  # This repeats only if `clear_abandoned` took the file between its creation and its lock.
        partial = folder / f".{uuid.uuid4().hex}{PARTIAL}"
        with ExitStack() as cleanup:
            stream = partial.open("x+b")
            cleanup.callback(partial.unlink, missing_ok=True)
            cleanup.enter_context(stream)
            try:
                if _lock(stream.fileno()):
                    cleanup.callback(os.close, os.dup(stream.fileno()))
            except BlockingIOError:
                continue
            if partial.exists():
                yield stream
                return


def clear_abandoned(folder: Path) -> None:
    """Delete the temporary files that killed processes left in a folder. A live writer's file is locked, and stays."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL}"):
        # The file may be locked, already renamed, or another user's.
        with suppress(OSError), partial.open("r+b") as stream:
            if _lock(stream.fileno()):
                for companion in set(folder.glob(f"{partial.stem}*")) - {partial}:
                    companion.unlink()
                partial.unlink()


@contextmanager
def atomic_path(path: Path, suffix: str | None = None) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to `path` only if the block succeeds.

    The block may open and lock that file in any way, so a .partial file of the same stem marks it as in use.
    """
    with _locked_partial(path.parent) as marker:
        marker.close()
        temporary = Path(marker.name).with_suffix(suffix or path.suffix)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_open(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary stream to a temporary file, and rename the file to `path` only if the block succeeds.

    The temporary file ends in .partial, so no reader picks it up if the process is killed.
    """
    with _locked_partial(path.parent) as stream:
        yield stream
        stream.close()
        Path(stream.name).replace(path)


def atomic_write(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with atomic_open(path) as stream:
        stream.write(content)


class WriteBehind:
    """Early write-back of large files. It frees their page cache, so that later files reuse warm memory pages."""

    MIN_BYTES = 1 << 22
    RECENT_FILES = 4

    def __init__(self) -> None:
        self.recent: deque[Path] = deque(maxlen=self.RECENT_FILES)

    def add(self, path: Path) -> None:
        """Start the write-back of a new file, and free the cache of an earlier one. Small files are skipped."""
        if not hasattr(os, "posix_fadvise") or path.stat().st_size < self.MIN_BYTES:
            return
        self.recent.append(path)
        for each in (path, self.recent[0]):  # The first call starts write-back; the second frees written pages.
            with suppress(FileNotFoundError), each.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def require_writable(path: Path) -> None:
    """Raise UsctError if no file can be created at `path`, so that a command fails before it does its work."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise UsctError(f"{path} cannot be written, as {folder} is a file. Choose another path.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsctError(f"{path} cannot be written, as you may not write in {folder}. Choose another path.")


def refuse_existing(*paths: Path, overwrite: bool) -> None:
    """Raise UsctError if a path is not writable, is a folder, or already exists while `overwrite` is false."""
    for path in paths:
        require_writable(path)
        if path.is_dir():
            raise UsctError(f"{path} is a folder. Choose another name.")
        if path.exists() and not overwrite:
            raise UsctError(f"{path} already exists. Choose another name, or pass --overwrite.")
