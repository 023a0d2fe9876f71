"""Some of the frames in a file or folder, read afresh each time that they are gone through."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tqdm import tqdm

from usct_edge.runtime.frames import Frames, input_files, spread

Opener = Callable[[Path], AbstractContextManager[Frames]]


@dataclass(frozen=True)
class Selection:
    open: Opener
    places: list[tuple[Path, int]]

    @classmethod
    def of(cls, source: Path, open: Opener, most: int | None = None) -> "Selection":
        """At most this many, from all over the source. A data set's folder stands for the waveforms in it."""
        files, places = input_files(source / "data" if (source / "data").is_dir() else source), []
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
        """With a progress bar."""
        return iter(tqdm(self, doing, unit="frame", leave=False, disable=None))
