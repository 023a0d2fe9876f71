"""The interface that every reader provides for an array in a file."""

import math
from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

MAX_SETTING_VALUES = 1 << 20
PART_NAMES = {"I": "Q", "i": "q", "real": "imag", "Real": "Imag", "re": "im", "Re": "Im", "r": "i"}  # I's, and Q's


class Array(Protocol):
    """An array that is read only when it is indexed.

    The index is `...`, an integer for the first axis, or a tuple with an integer or `:` for every axis.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the stored elements."""

    def __getitem__(self, index: Any) -> NDArray[Any]: ...


class Verifiable(ABC):
    """Stored data that can be incomplete or damaged, or can change while it is read."""

    @abstractmethod
    def verify(self) -> None:
        """Raise ValueError unless all the data is present and intact. Only the first call may be slow."""


class BrokenLink:
    """A name whose target is missing. It is an error only if the array is needed."""

    shape: tuple[int, ...] = ()
    dtype = np.dtype(float)

    def __init__(self, problem: str) -> None:
        self.problem = problem

    def __getitem__(self, index: Any) -> NDArray[Any]:
        raise ValueError(self.problem)


def verify(array: Array) -> None:
    """Raise ValueError if an array's storage is incomplete or damaged, so that none of its frames is served."""
    if isinstance(array, Verifiable):
        array.verify()


def flat_values(array: Array, name: str, most: int = MAX_SETTING_VALUES) -> NDArray[np.float64]:
    """Return a setting or an axis as a vector. Raises ValueError, without reading, if it has over `most` values."""
    if (size := math.prod(array.shape)) > most:
        raise ValueError(f"{name} has {size:,} entries, where at most {most:,} are expected")
    return np.ravel(array[...]).astype(float)


def i_then_q(fields: tuple[str, ...]) -> list[str]:
    """Return the two field names of a record of I and Q, with that of I first."""
    return sorted(fields, key=lambda name: PART_NAMES.get(name) not in fields)
