"""Settings files in; any file out whole or not at all, and never over earlier work unasked."""

import os
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from usct_edge.runtime.errors import UsctError, reading

Settings = TypeVar("Settings")
PARTIAL = ".partial"


def read_toml(path: Path, kind: type[Settings], name: str, remedy: str) -> Settings:
    with reading(path, name, remedy):
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=kind)


@contextmanager
def whole(path: Path, suffix: str | None = None) -> Iterator[Path]:
    """Yield a hidden path to write to; it becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{suffix or path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def written(path: Path) -> Iterator[IO[bytes]]:
    """As `whole`, through a stream. What a killed process leaves behind has no ending that a reader would look for."""
    with whole(path, PARTIAL) as partial, partial.open("w+b") as stream:
        yield stream


def write_whole(path: Path, content: bytes) -> None:
    with written(path) as stream:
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


def refuse_existing(*paths: Path, overwrite: bool) -> None:
    for path in paths:
        if path.is_dir():
            raise UsctError(f"{path} is a folder. Choose another name.")
        if path.exists() and not overwrite:
            raise UsctError(f"{path} already exists. Choose another name, or pass --overwrite.")
