"""The interface that every reader provides for an array in a file."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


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
