"""A subset of the frames in a file or folder, read from disk again on each iteration."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray
from tqdm import tqdm

from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.readers.frames import Frames, input_files, spread

Opener = Callable[[Path], AbstractContextManager[Frames]]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Selection:
    """An iterable of (description, frame) pairs. `places` holds each frame's file and index."""

    open: Opener
    places: list[tuple[Path, int]]

    @classmethod
    def of(cls, source: Path, open: Opener, most: int | None = None) -> "Selection":
        """Select all frames of a file or folder, or at most `most` that are spread evenly over it."""
        files = input_files(source)
        places = []
        for path in (files[n] for n in spread(len(files), most or len(files))):
            with open(path) as frames:
                places += [(path, index) for index in spread(len(frames), most or len(frames))]
        return cls(open, [places[n] for n in spread(len(places), most or len(places))])

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[tuple[str, NDArray[Any]]]:
        for path, places in groupby(self.places, lambda place: place[0]):
            with self.open(path) as frames:
                yield from ((f"frame {index} of {path.name}", frames[index]) for _, index in places)

    def shown(self, doing: str) -> Iterator[tuple[str, NDArray[Any]]]:
        """Iterate over the frames with a progress bar that is labelled `doing`."""
        return iter(tqdm(self, doing, unit="frame", leave=False, disable=None))

    def usable(self, make: Callable[[NDArray[Any]], Value], doing: str) -> Iterator[tuple[tuple[Path, int], Value]]:
        """Yield ((file, index), make(frame)) for each frame, with a progress bar that is labelled `doing`.

        A frame for which `make` raises FrameError is skipped with a warning. Raises UsctError if all are skipped.
        """
        faults = []
        for place, (name, frame) in zip(self.places, self.shown(doing), strict=True):
            try:
                value = make(frame)
            except FrameError as error:
                faults.append(f"{name}. {error}")
            else:
                yield place, value
        if len(faults) == len(self):
            raise UsctError(f"No frame can be used. The first is {faults[0]}")
        for fault in faults:
            logging.getLogger(__name__).warning("Leaving out %s", fault)
