"""What every reader of channel data provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.facts import Facts
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.readers.array_like import Array

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Recording:
    """One set of channel data in a file, translated into the plain form."""

    count: int  # of frames
    shape: tuple[int, int, int]  # (transmit, sample, element)
    is_iq: bool
    read: Callable[[int], NDArray[Any]]  # It returns one frame of `shape`, by its index in order of acquisition.
    facts: Facts
    grid: Grid | None = None
    gap: str = ""  # a sentence that says why the facts are incomplete, and how to save the file so that they are not


class Form(NamedTuple):
    """One file format. Its functions raise ValueError, with a clause on the cause, for what they cannot read."""

    find: Callable[[Arrays], list[str]]  # It returns each recording's name, for --key. It reads no frame.
    read: Callable[[Arrays, str], Recording]


def as_complex(i: NDArray[Any], q: NDArray[Any]) -> NDArray[np.complex64]:
    """Return I + jQ in single precision."""
    values = np.empty(i.shape, np.complex64)
    values.real, values.imag = i, q
    return values
