"""The arrays in a MATLAB version 5 file, as `save -v6` and `save -v7` write it. `matlab.py` describes their names.

SciPy loads each variable completely, and cannot list a file that holds an object. This reader lists the arrays from
their headers, and reads only the frames that are indexed. It follows MathWorks's "MAT-File Format".
"""

import math
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.readers.array_like import Array, Verifiable, flat_values
from usct_edge.runtime.readers.byte_sources import CUT_SHORT, ByteSource, DiskFile, Inflated, InMemory, ReadAhead
from usct_edge.runtime.readers.matlab import MAX_DEPTH, MAX_FIELD_VALUES, SEQUENCE, Structs, skipped_names
from usct_edge.runtime.readers.npy import Header
from usct_edge.runtime.readers.stored_array import StoredArray

HEADER_BYTES = 128
BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}  # by the version and byte order mark that end the header
MAX_FIELD_BYTES = 1 << 20  # the size limit of an array's dimensions, name or list of fields
MATRIX, COMPRESSED = 14, 15  # element types
NUMBER_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
STORED_TYPES = NUMBER_TYPES | {16: "u1", 17: "u2", 18: "u4"}  # The last three are UTF-8, UTF-16 and UTF-32.
CELL, STRUCT, TEXT = 1, 2, 4  # array classes
NUMBER_CLASSES = dict(enumerate(("f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), 6))
COMPLEX_FLAG = 0x800
MAX_STRUCTS_BYTES = 1 << 28  # the limit on the distinct small fields of one array of structs


class Element(NamedTuple):
    """A tagged block of bytes. `start` is the offset of its content, and `end` is that of the next element."""

    source: ByteSource
    byte_order: str
    kind: int
    start: int
    size: int
    end: int

    @classmethod
    def at(cls, source: ByteSource, byte_order: str, offset: int) -> "Element":
        """Read the tag at `offset`. No byte is read twice, because a compressed source would have to restart."""
        (kind,) = struct.unpack(f"{byte_order}I", source.read(offset, 4))
        if kind >> 16:  # A small element has its size and type in one word, and its content in the next.
            return cls(source, byte_order, kind & 0xFFFF, offset + 4, kind >> 16, offset + 8)
        (size,) = struct.unpack(f"{byte_order}I", source.read(offset + 4, 4))
        padding = 0 if kind == COMPRESSED else -size % 8
        return cls(source, byte_order, kind, offset + 8, size, offset + 8 + size + padding)

    def first_child(self) -> "Element":
        """Return the first element inside this one."""
        return self.at(self.source, self.byte_order, self.start)

    def following(self) -> "Element":
        """Return the element after this one."""
        return self.at(self.source, self.byte_order, self.end)

    def content(self) -> bytes:
        """Return the bytes of an element that belongs to an array's header."""
        if self.size > MAX_FIELD_BYTES:
            raise ValueError("the header of a variable is damaged")
        return self.source.read(self.start, self.size)

    def integers(self) -> list[int]:
        """Return the content as 32-bit integers."""
        return np.frombuffer(self.content(), f"{self.byte_order}u4").tolist()

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which the numbers are stored. MATLAB may choose a narrower one than the array's class."""
        if self.kind not in STORED_TYPES:
            raise ValueError("the header of a variable is damaged")
        return np.dtype(self.byte_order + STORED_TYPES[self.kind])


class Matrix(Verifiable):
    """A numeric array, whose real part is the element `real`. A complex array's imaginary part follows that."""

    def __init__(self, name: str, real: Element, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.name = name
        self.real = real
        self.shape = shape
        self.dtype = dtype

    @cached_property
    def _parts(self) -> list[StoredArray]:
        self._check_size(self.real)
        self.real.source.verify()
        elements = [self.real]
        if self.dtype.kind == "c":
            # Each part has a decoder of its own, so that consecutive frames need no restart.
            source = self.real.source
            imaginary = self.real._replace(source=source.duplicate() if isinstance(source, Inflated) else source)
            elements.append(self._check_size(imaginary.following()))
        return [StoredArray(part.source, part.start, Header(self.shape, True, part.dtype)) for part in elements]

    def _check_size(self, part: Element) -> Element:
        if part.size != math.prod(self.shape) * part.dtype.itemsize:
            raise ValueError(f"{self.name} declares the shape {self.shape}, but holds {part.size:,} bytes")
        return part

    def verify(self) -> None:
        self._parts[0].verify()

    def __getitem__(self, index: Any) -> NDArray[Any]:
        values = self._parts[0][index].astype(self.dtype, copy=False)
        if self.dtype.kind == "c":
            values.imag = self._parts[1][index]
        return values


class StoredStructs(Structs):
    """The structs whose fields lie one after another, from the end of the element `names` to the offset `end`."""

    def __init__(self, name: str, count: int, fields: list[str], names: Element, end: int) -> None:
        super().__init__(name, count)
        self._name = name
        self._places = {field: place for place, field in enumerate(fields)}
        self._stride = len(fields)
        self._names = names
        self._end = end
        self._decoded: dict[bytes, NDArray[np.float64] | None] = {b"": None}

    @cached_property
    def _contents(self) -> list[bytes]:
        """The element of each small field of each struct, read in one pass. Most repeat, and are kept only once."""
        source, offset = ReadAhead(self._names.source, self._end), self._names.end
        tag = struct.Struct(f"{self._names.byte_order}4xI")
        distinct: dict[bytes, bytes] = {}
        contents, kept_bytes = [], 0
        for _ in range(self.shape[0] * self._stride):
            size = tag.size + tag.unpack(source.read(offset, tag.size))[0]
            content = source.read(offset, size) if size <= 8 * MAX_FIELD_VALUES else b""
            if content not in distinct and (kept_bytes := kept_bytes + len(content)) > MAX_STRUCTS_BYTES:
                raise ValueError(f"{self._name} holds over {MAX_STRUCTS_BYTES:,} bytes of settings")
            contents.append(distinct.setdefault(content, content))
            offset += size + -size % 8
        self._names.source.verify()
        return contents

    def field(self, index: int, name: str) -> NDArray[np.float64] | None:
        if name not in self._places:
            return None
        if (content := self._contents[index * self._stride + self._places[name]]) not in self._decoded:
            element = Element.at(InMemory(content), self._names.byte_order, 0)
            array = dict(_walk(element, name, MAX_DEPTH, set())).get(name)
            self._decoded[content] = None if array is None else flat_values(array, name)
        return self._decoded[content]


def is_version_5(file: DiskFile) -> bool:
    """Return whether a file starts with the header of this format."""
    return file.size >= HEADER_BYTES and file.read(HEADER_BYTES - 4, 4) in BYTE_ORDERS


def arrays_in(file: DiskFile, with_sequence: bool = False) -> dict[str, Array]:
    """Return a file's numeric and text arrays by name. Objects, sparse matrices and function handles are left out."""
    byte_order = BYTE_ORDERS[file.read(HEADER_BYTES - 4, 4)]
    arrays: dict[str, Array] = {}
    offset = HEADER_BYTES
    while offset < file.size:
        variable = Element.at(file, byte_order, offset)
        if variable.start + variable.size > file.size:
            raise ValueError(CUT_SHORT)
        offset = variable.end
        if variable.kind == COMPRESSED:
            source = Inflated(file, "a compressed variable", variable.start, variable.end)
            variable = Element.at(source, byte_order, 0)
        arrays.update(_walk(variable, None, 0, skipped_names(with_sequence)))
    return arrays


def _walk(matrix: Element, name: str | None, depth: int, skipped: set[str]) -> Iterator[tuple[str, Array]]:
    """Yield the named arrays in a matrix element. `name` is None for a variable, whose element holds its name."""
    if matrix.kind != MATRIX:
        raise ValueError("the header of a variable is damaged")
    if not matrix.size or depth > MAX_DEPTH:
        return
    flags = (element := matrix.first_child()).integers()[0]
    if (kind := flags & 0xFF) not in (CELL, STRUCT, TEXT, *NUMBER_CLASSES):
        return
    shape = tuple((element := element.following()).integers())
    element = element.following()
    name = name or element.content().decode("latin-1")
    if not name or name in skipped or not (count := math.prod(shape)):  # The unnamed variable is the objects' data.
        return
    if kind == CELL:
        for n in range(1, count + 1):
            yield from _walk(element := element.following(), f"{name}{{{n}}}", depth + 1, skipped)
    elif kind == STRUCT:
        width = (element := element.following()).integers()[0]
        packed = (element := element.following()).content()
        fields = [packed[n : n + width].split(b"\0")[0].decode("latin-1") for n in range(0, len(packed), width or 1)]
        if name.rpartition(".")[2] in SEQUENCE:
            yield name, StoredStructs(name, count, fields, element, matrix.start + matrix.size)
            return
        for n in range(1, count + 1 if fields else 0):
            owner = f"{name}({n})" if count > 1 else name
            for field in fields:
                element = element.following()
                if field not in skipped:
                    yield from _walk(element, f"{owner}.{field}", depth + 1, skipped)
    elif kind == TEXT:
        text = element.following()
        yield name, Matrix(name, text, (text.size // text.dtype.itemsize,), np.dtype(np.uint32))
    else:
        dtype = np.dtype(NUMBER_CLASSES[kind])
        if flags & COMPLEX_FLAG:
            dtype = np.result_type(dtype, np.complex64)
        yield name, Matrix(name, element.following(), shape, dtype)
