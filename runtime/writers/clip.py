"""Clips: files that hold many frames, such as movies and cines.

Each frame is first appended to a hidden spool file, as one record. The clip is assembled from those records when it
ends or, after a kill, by the next run in that folder. So it appears under its name only once it is complete.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import IO, Any, ClassVar

import msgspec
import numpy as np

from usct_edge.runtime.core.files import atomic_open
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.readers import npy

SPOOL = ".spool"
PREFIX = struct.Struct("<qq")  # Each record is MessagePack, after its length in bytes and its frame's number.

Record = dict[str, Any]  # plain data, bytes and NumPy arrays


class Clip(ABC):
    """One kind of clip. An instance encodes the frames of one clip, which share their size, grid and probe."""

    max_frames: ClassVar[int] = 10_000
    max_bytes: ClassVar[int] = 1 << 30  # of the spool

    @abstractmethod
    def record(self, served: Served) -> Record:
        """Return all that `assemble` needs of the next frame."""

    @staticmethod
    @abstractmethod
    def assemble(stream: IO[bytes], records: Iterator[Record]) -> None:
        """Write the whole clip from at least one record. This may run in another process than `record` did."""


class Heading(msgspec.Struct):
    """The first record of a spool."""

    model: str  # the kind of model
    format: str  # the format's name, as in --format
    probe: str | None


class OpenClip:
    """A clip whose frames are being spooled."""

    def __init__(self, path: Path, heading: Heading, clip: Clip, first: Served) -> None:
        """`path` is the clip's final name. The `first` frame is not added yet."""
        self.spool = path.with_name(f".{path.name}{SPOOL}")
        self.series = first.series
        self.recording = first.frame.recording
        self.is_full = False
        self._clip = clip
        self._count = 0
        self._file = FileIO(self.spool, "w")
        self._heading: Heading | None = heading

    def add(self, served: Served) -> None:
        """Append a frame. After an error the clip counts as full, and holds the frames before this one."""
        self.is_full = True
        if self._heading is not None:
            self._append(-1, self._heading)
            self._heading = None
        self._append(served.ticket.number, self._clip.record(served))
        self._count += 1
        self.is_full = self._count >= self._clip.max_frames or self._file.tell() >= self._clip.max_bytes

    def close(self) -> None:
        """Close the spool, which is then ready for `Spool`."""
        self._file.close()

    def _append(self, number: int, content: object) -> None:
        packed = msgspec.msgpack.encode(content, enc_hook=_packed_array)
        for part in (PREFIX.pack(len(packed), number), packed):
            if self._file.write(part) < len(part):
                raise OSError("No space left on device")


class Spool:
    """The closed spool of one clip. A last record that was cut short is ignored."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.clip_path = path.with_name(path.name[1:].removesuffix(SPOOL))
        self.heading = next((msgspec.msgpack.decode(content, type=Heading) for content in self._contents()), None)
        self.numbers: list[int] = []  # of the clip's frames, once `assemble` has been called

    def assemble(self, kind: type[Clip], before: int | None = None) -> bool:
        """Write the clip from the frames whose numbers are under `before`. Return False if there are none."""
        numbers = [number for _, number in self._walk()][1:]
        self.numbers = [number for number in numbers if before is None or number < before]
        if self.numbers:
            contents = islice(self._contents(), 1, 1 + len(self.numbers))
            with atomic_open(self.clip_path) as stream:
                kind.assemble(stream, (msgspec.msgpack.decode(each, ext_hook=_unpacked_array) for each in contents))
        return bool(self.numbers)

    def _contents(self) -> Iterator[bytes]:
        return (read() for read, _ in self._walk())

    def _walk(self) -> Iterator[tuple[Callable[[], bytes], int]]:
        """Yield a function that reads each whole record, and that record's frame number."""
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            while len(prefix := file.read(PREFIX.size)) == PREFIX.size:
                length, number = PREFIX.unpack(prefix)
                if not file.tell() < (end := file.tell() + length) <= size:
                    return
                yield partial(file.read, length), number
                file.seek(end)


def _packed_array(values: Any) -> Any:
    if isinstance(values, np.generic):
        return values.item()
    return msgspec.msgpack.Ext(0, b"".join(npy.parts(values)))


def _unpacked_array(code: int, content: memoryview) -> Any:
    return npy.array_in(np.frombuffer(content, np.uint8))
