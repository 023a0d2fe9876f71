"""Checks that all of an HDF5 dataset is stored. HDF5 itself gives zeros, with no error, for whatever is missing."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401 - registers Blosc, which zea compresses with
import numpy as np

MAX_VIRTUAL_DEPTH = 8  # Virtual datasets can form a cycle.


def open_unlocked(path: Path, **options: Any) -> Any:
    """Open an HDF5 file for reading. No lock is taken, because a lock would make a writer of the file fail."""
    try:
        return h5py.File(path, "r", locking=False, **options)
    except OSError as error:
        if "locking" not in str(error):
            raise
        return h5py.File(path, "r", **options)  # This process already has the file open, and so holds its lock.


def required_sizes(dataset: Any, name: str, depth: int = 0) -> dict[Path, int]:
    """Return the other files that hold a dataset's values, each with the size in bytes that it must keep.

    Raises ValueError, which names the dataset and the missing part, unless every value is stored.
    """
    if not dataset.size:
        return {}
    if dataset.is_virtual:
        return _virtual_sources(dataset, name, depth)
    if dataset.external:
        return _raw_files(dataset, name)
    if dataset.chunks:
        _require_chunks(dataset, name)
    elif not dataset.id.get_storage_size():
        raise ValueError(f"{name}, of shape {dataset.shape}, was created but never written")
    return {}


def _require_chunks(dataset: Any, name: str) -> None:
    counts = [-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True)]
    if (missing := math.prod(counts) - dataset.id.get_num_chunks()) <= 0:
        return
    written = set()
    dataset.id.chunk_iter(lambda chunk: written.add(chunk.chunk_offset))
    starts = (tuple((np.array(np.unravel_index(n, counts)) * dataset.chunks).tolist()) for n in range(len(written) + 1))
    first = next(start for start in starts if start not in written)
    raise ValueError(
        f"{missing:,} of the {math.prod(counts):,} chunks of {name} were never written, from index {first}"
    )


def _raw_files(dataset: Any, name: str) -> dict[Path, int]:
    folder = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()))
    sizes: dict[Path, int] = {}
    remaining = dataset.size * dataset.id.get_type().get_size()
    for file_name, offset, capacity in dataset.external:
        if not (used := min(capacity, remaining)):
            break
        path = (folder / file_name).absolute()
        if not path.is_file():
            raise ValueError(f"the raw file of {name}, {path}, is missing")
        if (size := path.stat().st_size) < offset + used:
            raise ValueError(f"the raw file of {name}, {path}, has {size:,} of its {offset + used:,} bytes")
        sizes[path] = max(sizes.get(path, 0), offset + used)
        remaining -= used
    return sizes


def _virtual_sources(dataset: Any, name: str, depth: int) -> dict[Path, int]:
    if depth > MAX_VIRTUAL_DEPTH:
        raise ValueError("its virtual datasets are sources of each other")
    sizes: dict[Path, int] = {}
    covered = h5py.h5s.create_simple(dataset.shape)
    covered.select_none()
    for target, file_name, source_name, selection in dataset.virtual_sources():
        for start, stride, count, block in _hyperslabs(target, dataset.shape):
            if h5py.h5s.UNLIMITED in (*count, *block):
                raise ValueError(f"{name} is a virtual dataset of unlimited size, whose gaps cannot be found")
            covered.select_hyperslab(start, count, stride, block, h5py.h5s.SELECT_OR)
        label = f"{name}'s source {source_name} in {file_name}"
        if (path := _source_path(dataset, file_name)) is None:
            raise ValueError(f"{name}'s source file {file_name} is missing")
        with open_unlocked(path) as file:
            if not isinstance(source := file.get(source_name), h5py.Dataset):
                raise ValueError(f"{label} is missing")
            if selection.get_select_type() == h5py.h5s.SEL_ALL:
                fits = source.size == target.get_select_npoints()
            else:
                fits = np.less(selection.get_select_bounds()[1], source.shape).all()
            if not fits:
                raise ValueError(f"{label} has the shape {source.shape}, which does not fill its place")
            sizes |= required_sizes(source, label, depth + 1)
        if file_name != ".":
            sizes[path] = path.stat().st_size
    if (missing := dataset.size - covered.get_select_npoints()) > 0:
        raise ValueError(f"{missing:,} of the {dataset.size:,} values of the virtual dataset {name} have no source")
    return sizes


def _hyperslabs(space: Any, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Yield the (start, stride, count, block) of each part of a selection in an array of `shape`."""
    ones = (1,) * len(shape)
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        yield (0,) * len(shape), ones, ones, shape
    elif space.is_regular_hyperslab():
        yield space.get_regular_hyperslab()
    else:
        for first, last in space.get_select_hyper_blocklist():
            yield tuple(first), ones, ones, tuple(last - first + 1)


def _source_path(dataset: Any, file_name: str) -> Path | None:
    """Return a virtual source's file, searching in the same order as HDF5, or None if it is missing."""
    own, named = Path(dataset.file.filename), Path(file_name)
    if file_name == ".":
        return own
    prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
    folders = [*map(Path, filter(None, prefix.split(os.pathsep))), own.parent, Path(), own.resolve().parent]
    places = [folder / (named.name if named.is_absolute() else named) for folder in folders]
    return next(
        (path.absolute() for path in ([named, *places] if named.is_absolute() else places) if path.is_file()), None
    )
