"""The arrays in a MATLAB file, with MATLAB's axis order and names, such as `IData{1}` and `PData(2).Size`.

Text is given as its character codes. This module reads version 7.3, and `matlab5.py` reads the earlier versions.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.readers.array_like import Array, Verifiable, verify

# Verasonics channel data, pictures and sequence: they hold no IQ, and are gigabytes or thousands of small arrays.
SKIPPED = {"RcvData", "ImgData", "ImgDataP", "Receive", "Event", "TX", "ReconInfo", "SeqControl", "UI", "Region"}
MAX_DEPTH = 16  # of nested cells and structs. References can form a cycle.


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


def in_hdf5(file: Any, checked: Callable[[Any], Array]) -> dict[str, Array]:
    """Return the arrays of an open version 7.3 (HDF5) file by name. `checked` makes an Array of each dataset."""
    import h5py

    def walk(name: str, item: Any, depth: int) -> Iterator[tuple[str, Array]]:
        if depth > MAX_DEPTH:
            return
        if isinstance(item, h5py.Group):
            for field in item.keys() - SKIPPED:
                # In an array of structs, each field lists references and has no class of its own.
                if _holds_references(item[field]) and "MATLAB_class" not in item[field].attrs:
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

    variables = sorted(name for name in file.keys() - SKIPPED if not name.startswith("#"))
    return dict(found for name in variables for found in walk(name, file[name], 0))


def _holds_references(item: Any) -> bool:
    return getattr(item, "dtype", None) == np.dtype(object)
