"""Settings files in; any file out whole or not at all, and never over earlier work unasked."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from usct_edge.runtime.errors import UsctError, reading

Settings = TypeVar("Settings")


def read_toml(path: Path, kind: type[Settings], name: str, remedy: str) -> Settings:
    with reading(path, name, remedy):
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=kind)


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to; it becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with whole(path) as partial:
        partial.write_bytes(content)


def refuse_existing(*paths: Path, overwrite: bool) -> None:
    for path in paths:
        if path.exists() and not overwrite:
            raise UsctError(f"{path} already exists. Choose another name, or pass --overwrite.")
