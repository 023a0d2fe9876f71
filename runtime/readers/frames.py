"""Frames in: which files a run reads, and what each model's reader gives back."""

import logging
import re
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.readers.arrays import OPENERS, is_array_file


class Frames(Protocol):
    """The frames of one file, each read when it is asked for."""

    path: Path

    @property
    def grid(self) -> Grid | None:
        """Where the frames' pixels lie, if they are images and the file says."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> NDArray[Any]: ...


def input_files(path: Path) -> list[Path]:
    """A file, or a folder's files in counting order: scan2 comes before scan10. A data set stands for its waveforms."""
    if not path.is_dir():
        return [path]
    if (path / "data").is_dir() and not any(map(is_array_file, path.iterdir())):
        path = path / "data"
    files = sorted(filter(is_array_file, path.iterdir()), key=counting_order)
    if not files:
        raise UsctError(f"{path} holds no {', '.join(OPENERS)} file. Name the folder that holds the files themselves.")
    if others := [p.name for p in path.iterdir() if p.is_file() and not (is_array_file(p) or p.name.startswith("."))]:
        logging.getLogger(__name__).warning(
            "Leaving out %d files of other types, such as %s.", len(others), min(others)
        )
    return files


def counting_order(path: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)


def spread(count: int, most: int) -> list[int]:
    """Up to `most` of range(count), from all over it."""
    return [n * count // min(count, most) for n in range(min(count, most))]
