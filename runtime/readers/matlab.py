"""The arrays in a MATLAB file, with MATLAB's axis order and names, such as `IData{1}` and `PData(2).Size`.

Text is given as its character codes.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.readers.array_like import Array

# Verasonics channel data, pictures and sequence: they hold no IQ, and are gigabytes or thousands of small arrays.
SKIPPED = {"RcvData", "ImgData", "ImgDataP", "Receive", "Event", "TX", "ReconInfo", "SeqControl", "UI", "Region"}


class ReversedAxes:
    """A view of an HDF5 dataset in MATLAB's axis order. Version 7.3 stores each array with its axes reversed."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.shape = dataset.shape[::-1]
        self.dtype = dataset.dtype

    def __getitem__(self, index: Any) -> NDArray[Any]:
        index = index if isinstance(index, tuple) else (index, ...)
        return np.asarray(self.dataset[(...,) if index[0] is ... else index[::-1]]).T


def in_hdf5(file: Any) -> dict[str, Array]:
    """Return the arrays of an open version 7.3 (HDF5) file by name. Each is read when it is indexed."""
    import h5py

    def walk(name: str, item: Any, depth: int) -> Iterator[tuple[str, Array]]:
        if depth > 16:  # References can form a cycle.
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
            yield name, ReversedAxes(item)

    variables = sorted(name for name in file.keys() - SKIPPED if not name.startswith("#"))
    return dict(found for name in variables for found in walk(name, file[name], 0))


def _holds_references(item: Any) -> bool:
    return getattr(item, "dtype", None) == np.dtype(object)


def in_version_5(path: Path) -> dict[str, Array]:
    """Return the arrays of a version 5 file by name.

    This format compresses each variable as one block, so each is loaded completely. A variable cannot exceed 2 GB.
    """
    from scipy.io import loadmat, whosmat

    def walk(name: str, value: Any) -> Iterator[tuple[str, Array]]:
        if type(value) is not np.ndarray or not value.size:  # such as a function handle, or a sparse matrix
            return
        if value.dtype.names:
            for n, item in enumerate(value.ravel("F"), 1):
                for field in sorted(set(value.dtype.names) - SKIPPED):
                    yield from walk(f"{name}({n}).{field}" if value.size > 1 else f"{name}.{field}", item[field])
        elif value.dtype == object:
            for n, item in enumerate(value.ravel("F"), 1):
                yield from walk(f"{name}{{{n}}}", item)
        else:
            yield name, value.ravel().view(np.uint32) if value.dtype.kind == "U" else value

    with path.open("rb") as stream:
        names = [name for name, _, _ in whosmat(stream) if name not in SKIPPED and not name.startswith("__")]
        variables = loadmat(stream, variable_names=names)
    return dict(found for name in names for found in walk(name, variables.get(name)))
