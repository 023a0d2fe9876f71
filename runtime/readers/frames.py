"""The list of a run's input files, and the interface of each model's frame reader."""

import logging
import re
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.readers.arrays import OPENERS, is_array_file


class Frames(Protocol):
    """The frames of one file. Each frame is read when it is indexed."""

    path: Path

    @property
    def grid(self) -> Grid | None:
        """The pixel positions, or None if the frames are not images or the file does not give them."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> NDArray[Any]: ...


def input_files(path: Path) -> list[Path]:
    """Return the file at `path`, or a folder's array files in natural order (scan2 before scan10).

    For a data set folder, return the waveform files in its `data` subfolder.
    """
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
    """Return a sort key for natural order, in which scan2 comes before scan10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)


def spread(count: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced indices from range(count)."""
    return [n * count // min(count, most) for n in range(min(count, most))]
