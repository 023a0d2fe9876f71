"""Settings files in; any file out whole or not at all, and never over earlier work unasked."""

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
    with reading(path, name, remedy):
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=kind)


@contextmanager
def atomic_path(path: Path, suffix: str | None = None) -> Iterator[Path]:
    """Yield a hidden path to write to; it becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{suffix or path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_open(path: Path) -> Iterator[IO[bytes]]:
    """As `whole`, through a stream. What a killed process leaves behind has no ending that a reader would look for."""
    with atomic_path(path, PARTIAL) as partial, partial.open("w+b") as stream:
        yield stream


def atomic_write(path: Path, content: bytes) -> None:
    with atomic_open(path) as stream:
        stream.write(content)


class WriteBehind:
    """Sends large files to the disk at once and frees their cache, so that each is written to pages that are warm."""

    FROM_BYTES, KEPT = 1 << 22, 4

    def __init__(self) -> None:
        self.recent: deque[Path] = deque(maxlen=self.KEPT)

    def add(self, path: Path) -> None:
        if not hasattr(os, "posix_fadvise") or path.stat().st_size < self.FROM_BYTES:
            return
        self.recent.append(path)
        for each in (path, self.recent[0]):  # The first call starts the writing, and the second frees what is written.
            with suppress(FileNotFoundError), each.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def require_writable(path: Path) -> None:
    """Raise UsctError if no file could be made at `path`, so that a command stops before its work and not after."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise UsctError(f"{path} cannot be written, as {folder} is a file. Choose another path.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsctError(f"{path} cannot be written, as you may not write in {folder}. Choose another path.")


def refuse_existing(*paths: Path, overwrite: bool) -> None:
    """Raise UsctError unless each file can be written, and replaces nothing that the user has not allowed."""
    for path in paths:
        require_writable(path)
        if path.is_dir():
            raise UsctError(f"{path} is a folder. Choose another name.")
        if path.exists() and not overwrite:
            raise UsctError(f"{path} already exists. Choose another name, or pass --overwrite.")
