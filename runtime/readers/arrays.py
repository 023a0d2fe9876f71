"""Lazy access to the named arrays in a file, so that only the requested parts are read."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import IO

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.readers import lowband, matlab5, npy
from usct_edge.runtime.readers.array_like import Array, BrokenLink, flat_values
from usct_edge.runtime.readers.byte_sources import ByteSource, DiskFile, ZipMember
from usct_edge.runtime.readers.stored_array import StoredArray

HDF5_SIGNATURE = b"\x89HDF"


def _npy_array(stream: IO[bytes], source: ByteSource, size: int, subject: str) -> StoredArray:
    """Return the array in `size` bytes of .npy data, of which `stream` gives the header and `source` the values."""
    header = npy.read_header(stream)
    start = stream.tell()
    if min(header.shape, default=0) < 0 or (not header.dtype.hasobject and start + header.nbytes > size):
        raise ValueError(f"{subject} is cut short, at {size - start:,} bytes, for its shape of {header.shape}")
    return StoredArray(source, start, header)


@contextmanager
def _npy(path: Path) -> Iterator[Mapping[str, Array]]:
    with closing(DiskFile(path)) as file:
        if file.stream.read(6) == b"MATLAB":
            raise UsctError(f"{path} is a MATLAB file despite its name. Rename it to end in .mat.")
        file.stream.seek(0)
        array = _npy_array(file.stream, file, file.size, "it")
        array.verify()
        yield {"": array}


@contextmanager
def _npz(path: Path) -> Iterator[Mapping[str, Array]]:
    with closing(DiskFile(path)) as file, zipfile.ZipFile(file.stream) as archive:
        arrays = {}
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as stream:
                    arrays[name] = _npy_array(stream, ZipMember(file, archive, member), member.file_size, name)
        yield arrays


@contextmanager
def _lowband(path: Path) -> Iterator[Mapping[str, Array]]:
    with _npz(path) as stored:
        samples = int(flat_values(stored["samples"], "samples", 1)[0])
        yield {"": lowband.LowBandArray(stored["coefficients"], stored["basis"], samples)}


def _hdf5(path: Path, with_sequence: bool = False) -> AbstractContextManager[Mapping[str, Array]]:
    from usct_edge.runtime.readers.hdf5 import open_datasets  # Importing h5py is slow.

    return open_datasets(path, with_sequence)


@contextmanager
def _mat(path: Path, with_sequence: bool = False) -> Iterator[Mapping[str, Array]]:
    with closing(DiskFile(path)) as file:
        if matlab5.is_version_5(file):
            yield matlab5.arrays_in(file, with_sequence)
            return
        if HDF5_SIGNATURE not in file.read(0, min(file.size, 1024)):
            raise ValueError("it is not a MATLAB file of version 5 to 7.3")
    with _hdf5(path, with_sequence) as arrays:
        yield arrays


OPENERS: dict[str, Callable[[Path], AbstractContextManager[Mapping[str, Array]]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".uff": _hdf5,
    ".mat": _mat,
    lowband.SUFFIX: _lowband,
}


def open_arrays(path: Path, with_sequence: bool = False) -> AbstractContextManager[Mapping[str, Array]]:
    """Return a context manager that gives a file's arrays by name. A file's one unnamed array has the name "".

    A Verasonics workspace's channel data and pulse sequence are listed only `with_sequence`.
    """
    size = path.stat().st_size
    if path.suffix.lower() not in OPENERS:
        raise UsctError(f"{path} is of a type that cannot be read. Save it as one of {', '.join(OPENERS)}.")
    if size == 0:
        raise ValueError("it is empty")
    if with_sequence and path.suffix.lower() == ".mat":
        return _mat(path, with_sequence)
    return OPENERS[path.suffix.lower()](path)


def is_array_file(path: Path) -> bool:
    """Return whether a path is a file of a supported type.

    Hidden files are excluded, because they are partly written or belong to the desktop. A broken link is included, so
    that an error can name it.
    """
    return path.suffix.lower() in OPENERS and not path.name.startswith(".") and (path.is_file() or not path.exists())


def distinct(arrays: Mapping[str, Array], names: Iterable[str]) -> list[str]:
    """Return the `names` without those that are only links to an array that is already among them."""
    wanted = set(names)
    first_names: dict[int, str] = {}
    for name in filter(wanted.__contains__, arrays):
        first_names.setdefault(id(arrays[name]), name)
    return list(first_names.values())


def broken_links(arrays: Mapping[str, Array]) -> list[str]:
    """Return a clause for each link whose target is missing, for a message."""
    return [array.problem for array in arrays.values() if isinstance(array, BrokenLink)]


def describe(arrays: Mapping[str, Array]) -> str:
    """Return the names and shapes of the 12 largest arrays, for a message. A workspace can hold hundreds."""
    present = [name for name in arrays if not isinstance(arrays[name], BrokenLink)]
    names = sorted(present, key=lambda name: -math.prod(arrays[name].shape))[:12]
    listed = ", ".join(f"{name} {arrays[name].shape}".strip() for name in names) or "no array"
    return f"{listed} ({broken[0]})" if (broken := broken_links(arrays)) else listed
