"""The arrays in a MATLAB file, with MATLAB's axis order and names, such as `IData{1}` and `PData(2).Size`.

Text is given as its character codes. This module reads version 7.3, and `matlab5.py` reads the earlier versions.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.readers.array_like import Array, Verifiable, verify

# Verasonics channel data, pictures and sequence: they hold no IQ, and are gigabytes or thousands of small arrays.
SKIPPED = {"RcvData", "ImgData", "ImgDataP", "Receive", "Event", "TX", "ReconInfo", "SeqControl", "UI", "Region"}
MAX_DEPTH = 16  # of nested cells and structs. References can form a cycle.
SEQUENCE = {"Receive", "Event", "TX"}  # With the sequence, each of these is listed as one `Structs`.
MAX_STRUCTS = 1 << 20
MAX_FIELD_VALUES = 1 << 12  # A longer field of `Structs`, such as a simulated pressure field, is not read.


def skipped_names(with_sequence: bool) -> set[str]:
    """Return the names of the variables and fields that are not listed."""
    return SKIPPED - SEQUENCE - {"RcvData"} if with_sequence else SKIPPED


class Structs(ABC):
    """A long array of structs. It is listed under one name, and a field is decoded only when it is asked for."""

    dtype = np.dtype(object)

    def __init__(self, name: str, count: int) -> None:
        if count > MAX_STRUCTS:
            raise ValueError(f"{name} has {count:,} entries, where at most {MAX_STRUCTS:,} are expected")
        self.shape: tuple[int, ...] = (count,)

    @abstractmethod
    def field(self, index: int, name: str) -> NDArray[np.float64] | None:
        """Return a field of the struct at a zero-based index as a vector, or None unless it holds a few numbers."""

    def __getitem__(self, index: Any) -> NDArray[Any]:
        raise ValueError("it holds structs, and not numbers")


class Hdf5Structs(Structs):
    """The structs in an HDF5 group. Each field lists one reference for each struct, unless there is only one."""

    def __init__(self, name: str, group: Any) -> None:
        self._group = group
        self._references: dict[str, NDArray[Any]] = {}
        first = next(iter(group.values()), None)
        super().__init__(name, first.size if first is not None and _spans_structs(first) else 1)

    def field(self, index: int, name: str) -> NDArray[np.float64] | None:
        from h5py import h5a, h5d, h5r, h5s  # These are several times faster than h5py's Dataset.

        if name not in self._references:
            if (item := self._group.get(name)) is None:
                return None
            is_listed = _spans_structs(item) and item.size == self.shape[0]
            self._references[name] = item[...].ravel() if is_listed else np.array([item.ref])
        stored = h5r.dereference(self._references[name][index], self._group.id)
        if not isinstance(stored, h5d.DatasetID) or h5a.exists(stored, b"MATLAB_empty"):
            return None
        if not 0 < (size := math.prod(stored.shape)) <= MAX_FIELD_VALUES:
            return None
        stored.read(h5s.ALL, h5s.ALL, values := np.empty(size))
        return values


class ReversedAxes(Verifiable):
    """A view of an HDF5 dataset in MATLAB's axis order. Version 7.3 stores each array with its axes reversed."""

    def __init__(self, dataset: Array) -> None:
        self.dataset = dataset
        self.shape = dataset.shape[::-1]
        self.dtype = dataset.dtype

    def verify(self) -> None:
        verify(self.dataset)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        index = index if isinstance(index, tuple) else (index, ...)
        return np.asarray(self.dataset[(...,) if index[0] is ... else index[::-1]]).T


def in_hdf5(file: Any, checked: Callable[[Any], Array], with_sequence: bool = False) -> dict[str, Array]:
    """Return the arrays of an open version 7.3 (HDF5) file by name. `checked` makes an Array of each dataset."""
    import h5py

    skipped = skipped_names(with_sequence)

    def walk(name: str, item: Any, depth: int) -> Iterator[tuple[str, Array]]:
        if depth > MAX_DEPTH:
            return
        if isinstance(item, h5py.Group) and name.rpartition(".")[2] in SEQUENCE:
            yield name, Hdf5Structs(name, item)
        elif isinstance(item, h5py.Group):
            for field in item.keys() - skipped:
                if _spans_structs(item[field]):
                    for n, reference in enumerate(references := item[field][...].ravel(), 1):
                        owner = f"{name}({n})" if len(references) > 1 else name
                        yield from walk(f"{owner}.{field}", file[reference], depth + 1)
                else:
                    yield from walk(f"{name}.{field}", item[field], depth + 1)
        elif _holds_references(item):
            for n, reference in enumerate(item[...].ravel(), 1):
                yield from walk(f"{name}{{{n}}}", file[reference], depth + 1)
        elif "MATLAB_empty" not in item.attrs:
            yield name, ReversedAxes(checked(item))

    variables = sorted(name for name in file.keys() - skipped if not name.startswith("#"))
    return dict(found for name in variables for found in walk(name, file[name], 0))


def _spans_structs(field: Any) -> bool:
    """Return whether a field belongs to an array of structs. It then lists references, and has no class of its own."""
    return _holds_references(field) and "MATLAB_class" not in field.attrs


def _holds_references(item: Any) -> bool:
    return getattr(item, "dtype", None) == np.dtype(object)
