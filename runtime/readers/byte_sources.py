"""Random access to the bytes of a file, a ZIP member or a zlib stream, with errors for missing or damaged bytes.

No file is memory-mapped, because reading the map of a file that was shortened kills the process with SIGBUS.
"""

import io
import os
import threading
import zipfile
import zlib
from abc import abstractmethod
from pathlib import Path
from typing import IO

from usct_edge.runtime.readers.array_like import Verifiable

CUT_SHORT = "it is cut short"
SHORTENED = "it was cut short while it was being read"
REWRITTEN = "it was changed while it was being read"
PIECE_BYTES = 1 << 18  # Data is decompressed in pieces of this size, to bound the memory.
MAX_KEPT_BYTES = 32_000_000  # A ZIP member up to this size stays in memory, so that it is decompressed only once.


class ByteSource(Verifiable):
    """Bytes that can be read at any offset."""

    @abstractmethod
    def fill(self, buffer: memoryview, offset: int) -> None:
        """Fill a byte buffer from `offset`. Raises ValueError if the bytes end first."""

    def read(self, offset: int, count: int) -> bytes:
        """Return exactly `count` bytes from `offset`."""
        self.fill(memoryview(content := bytearray(count)), offset)
        return bytes(content)


class DiskFile(ByteSource):
    """An open file, which must keep the size and modification time that it had when it was opened."""

    def __init__(self, path: Path) -> None:
        self.stream = path.open("rb", buffering=0)
        self.size, self.modified_ns = self.stamp()
        self._lock = threading.Lock()

    def stamp(self) -> tuple[int, int]:
        """Return the file's present size in bytes and modification time in ns."""
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def verify(self) -> None:
        if (stamp := self.stamp()) != (self.size, self.modified_ns):
            raise ValueError(SHORTENED if stamp[0] < self.size else REWRITTEN)

    def fill(self, buffer: memoryview, offset: int) -> None:
        with self._lock:
            self.stream.seek(offset)
            while buffer:
                if not (count := self.stream.readinto(buffer)):
                    raise ValueError(CUT_SHORT)
                buffer = buffer[count:]

    def close(self) -> None:
        """Close the file."""
        self.stream.close()


class InMemory(ByteSource):
    """Bytes that were already read."""

    def __init__(self, content: bytes) -> None:
        self.content = content

    def verify(self) -> None:
        """Do nothing, because these bytes cannot change."""

    def fill(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) > len(self.content):
            raise ValueError(CUT_SHORT)
        buffer[:] = self.content[offset : offset + len(buffer)]


class ReadAhead:
    """A buffer for many small reads at ascending offsets, all before the offset `end` of `source`."""

    def __init__(self, source: ByteSource, end: int) -> None:
        self.source = source
        self.end = end
        self._start = 0
        self._content = b""

    def read(self, offset: int, count: int) -> bytes:
        """Return exactly `count` bytes from `offset`."""
        if offset + count > self._start + len(self._content):
            if offset + count > self.end:
                raise ValueError(CUT_SHORT)
            kept = self._content[offset - self._start :]
            first = offset + len(kept)
            self._content = kept + self.source.read(first, min(max(count, PIECE_BYTES), self.end - first))
            self._start = offset
        return self._content[offset - self._start : offset - self._start + count]


class _Sequential(ByteSource):
    """Bytes that can only be decoded in order, and whose checksum is tested when their end is reached."""

    def __init__(self, file: DiskFile, name: str) -> None:
        self.file = file
        self.name = name
        self.position = 0
        self.is_intact = False

    @abstractmethod
    def _rewind(self) -> None:
        """Restart the decoder at the first byte."""

    @abstractmethod
    def _decode(self, most: int) -> bytes:
        """Return up to `most` further bytes, or none at the end."""

    def verify(self) -> None:
        self.file.verify()
        if not self.is_intact:
            self._read_to_end()
            self.is_intact = True

    def fill(self, buffer: memoryview, offset: int) -> None:
        if offset < self.position:
            self._rewind()
            self.position = 0
        while buffer:
            skipped = offset - self.position
            if not (piece := self._next(min(skipped if skipped > 0 else len(buffer), PIECE_BYTES))):
                raise ValueError(f"{self.name} is cut short")
            if skipped <= 0:
                buffer[: len(piece)] = piece
                buffer = buffer[len(piece) :]

    def _read_to_end(self) -> None:
        while self._next(PIECE_BYTES):
            pass

    def _next(self, most: int) -> bytes:
        try:
            piece = self._decode(most)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(f"{self.name} is damaged ({error})") from error
        self.position += len(piece)
        return piece


class ZipMember(_Sequential):
    """The bytes of a member of the ZIP archive in `file`."""

    def __init__(self, file: DiskFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        super().__init__(file, member.filename)
        self.archive = archive
        self.member = member
        self.content: bytes | None = None
        self._rewind()

    def _rewind(self) -> None:
        # The member is opened again, because a seek turns off the CRC test in newer versions of Python.
        self.stream: IO[bytes] = self.archive.open(self.member) if self.content is None else io.BytesIO(self.content)

    def _decode(self, most: int) -> bytes:
        return self.stream.read(most)

    def _read_to_end(self) -> None:
        if self.member.file_size <= MAX_KEPT_BYTES:
            self._rewind()
            self.position = 0
            self.content = self._next(self.member.file_size)
        super()._read_to_end()


class Inflated(_Sequential):
    """The decompressed bytes of the zlib stream that lies between two offsets of a file."""

    def __init__(self, file: DiskFile, name: str, start: int, end: int) -> None:
        super().__init__(file, name)
        self.start = start
        self.end = end
        self._rewind()

    def duplicate(self) -> "Inflated":
        """Return the same bytes with a decoder of their own."""
        other = Inflated(self.file, self.name, self.start, self.end)
        other.is_intact = self.is_intact
        return other

    def _rewind(self) -> None:
        self.decoder = zlib.decompressobj()
        self.consumed = self.start

    def _decode(self, most: int) -> bytes:
        while not self.decoder.eof:
            if not (packed := self.decoder.unconsumed_tail):
                packed = self.file.read(self.consumed, min(PIECE_BYTES // 4, self.end - self.consumed))
                self.consumed += len(packed)
            if piece := self.decoder.decompress(packed, most):
                return piece
            if not packed:
                raise EOFError("its compressed data ends early")
        return b""
