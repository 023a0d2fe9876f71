"""File helpers: TOML settings, atomic writes, and checks that prevent accidental overwriting."""

import os
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from usct_edge.runtime.core.errors import UsctError, reading

Settings = TypeVar("Settings")
PARTIAL = ".partial"


def read_toml(path: Path, kind: type[Settings], name: str, remedy: str) -> Settings:
    """Decode a TOML file as the type `kind`. The error for a bad file calls it `name` and gives the `remedy`."""
    with reading(path, name, remedy):
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=kind)


@contextmanager
def atomic_path(path: Path, suffix: str | None = None) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{suffix or path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_open(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary stream to a temporary file, and rename the file to `path` only if the block succeeds.

    The temporary file ends in .partial, so no reader picks it up if the process is killed.
    """
    with atomic_path(path, PARTIAL) as partial, partial.open("w+b") as stream:
        yield stream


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
