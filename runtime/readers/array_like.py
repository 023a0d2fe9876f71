"""What every reader gives for an array in a file."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Array(Protocol):
    """An array that is read only when it is indexed.

    The index is `...`, a position on the first axis, or a position or whole slice for every axis.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, index: Any) -> NDArray[Any]: ...
