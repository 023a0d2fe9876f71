"""Lazy access to the named arrays in a file, so that only the requested parts are read."""

import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.readers import lowband, matlab, npy
from usct_edge.runtime.readers.array_like import Array

LARGEST_INTERLEAVED_BYTES = 256_000_000
CHUNK_CACHE_BYTES = 256_000_000  # An HDF5 chunk often spans many frames, and would be decompressed for each.


class ZippedArray:
    """An array in an .npz file that can be read one frame at a time. NumPy's own reader would load all of it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.shape, self.fortran_order, self.dtype = npy.read_header(stream)
        self.start = stream.tell()
        self.cached: NDArray[Any] | None = None

    def __getitem__(self, index: Any) -> NDArray[Any]:
        if isinstance(index, tuple) and all(part == slice(None) for part in index[1:]):
            index = ... if index[0] == slice(None) else index[0]
        if not isinstance(index, int | np.integer) or self.fortran_order:
            if index is not ... and math.prod(self.shape) * self.dtype.itemsize > LARGEST_INTERLEAVED_BYTES:
                raise ValueError("its frames are interleaved; save np.ascontiguousarray(frames), frames first")
            if self.cached is None:
                self.stream.seek(0)
                self.cached = np.lib.format.read_array(self.stream)
            return self.cached[index]
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.stream.seek(self.start + index * size)
        return np.frombuffer(self.stream.read(size), self.dtype).reshape(self.shape[1:])


@contextmanager
def _npy(path: Path) -> Iterator[Mapping[str, Array]]:
    with path.open("rb") as stream:
        if stream.read(6) == b"MATLAB":
            raise UsctError(f"{path} is a MATLAB file despite its name. Rename it to end in .mat.")
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        if "mmap length" in str(error):
            raise ValueError("it is cut short") from error
        raise
    yield {"": array}


@contextmanager
def _npz(path: Path) -> Iterator[Mapping[str, Array]]:
    with zipfile.ZipFile(path) as archive, ExitStack() as streams:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        yield {name[:-4]: ZippedArray(streams.enter_context(archive.open(name))) for name in names}


@contextmanager
def _lowband(path: Path) -> Iterator[Mapping[str, Array]]:
    with _npz(path) as stored:
        yield {"": lowband.LowBandArray(path, stored["coefficients"].shape, int(stored["samples"][...]))}


@contextmanager
def _hdf5(path: Path) -> Iterator[Mapping[str, Array]]:
    import h5py
    import hdf5plugin  # noqa: F401 - registers Blosc, which zea compresses with

    with h5py.File(path, "r", rdcc_nbytes=CHUNK_CACHE_BYTES, rdcc_nslots=100_003, rdcc_w0=1) as file:
        if any("MATLAB_class" in item.attrs for item in file.values() if item):
            yield matlab.in_hdf5(file)
            return
        names: list[str] = []
        file.visit(names.append)
        yield {
            name: file[name] for name in names if isinstance(file[name], h5py.Dataset) and file[name].shape is not None
        }


def _mat(path: Path) -> AbstractContextManager[Mapping[str, Array]]:
    import h5py

    return _hdf5(path) if h5py.is_hdf5(path) else nullcontext(matlab.in_version_5(path))


OPENERS: dict[str, Callable[[Path], AbstractContextManager[Mapping[str, Array]]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".uff": _hdf5,
    ".mat": _mat,
    lowband.SUFFIX: _lowband,
}


def open_arrays(path: Path) -> AbstractContextManager[Mapping[str, Array]]:
    """Return a context manager that gives a file's arrays by name. A file's one unnamed array has the name ""."""
    size = path.stat().st_size
    if path.suffix.lower() not in OPENERS:
        raise UsctError(f"{path} is of a type that cannot be read. Save it as one of {', '.join(OPENERS)}.")
    if size == 0:
        raise ValueError("it is empty")
    return OPENERS[path.suffix.lower()](path)


def is_array_file(path: Path) -> bool:
    """Return whether a path is a file of a supported type.

    Hidden files are excluded, because they are partly written or belong to the desktop. A broken link is included, so
    that an error can name it.
    """
    return path.suffix.lower() in OPENERS and not path.name.startswith(".") and (path.is_file() or not path.exists())


def describe(arrays: Mapping[str, Array]) -> str:
    """Return the names and shapes of the 12 largest arrays, for a message. A workspace can hold hundreds."""
    names = sorted(arrays, key=lambda name: -math.prod(arrays[name].shape))[:12]
    return ", ".join(f"{name} {arrays[name].shape}".strip() for name in names) or "no array"
