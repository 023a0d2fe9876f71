"""The small arrays in which a scanner's file describes an acquisition."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.forms.recording import Arrays
from usct_edge.runtime.channels.limits import MAX_ELEMENTS, MAX_TRANSMITS
from usct_edge.runtime.readers.array_like import flat_values


@dataclass(frozen=True)
class Settings:
    """The arrays whose names start with `prefix`. Each method returns None for a name that is absent or empty."""

    arrays: Arrays
    prefix: str = ""

    def under(self, group: str) -> "Settings":
        """Return the settings in a group or struct, whose name is given with its separator."""
        return Settings(self.arrays, self.prefix + group)

    def array(self, *names: str) -> NDArray[np.float64] | None:
        """Return the first of the named arrays that is present, in its own shape."""
        for name in (self.prefix + name for name in names):
            if name in self.arrays and 0 not in (shape := self.arrays[name].shape):
                return flat_values(self.arrays[name], name, MAX_TRANSMITS * MAX_ELEMENTS).reshape(shape)
        return None

    def shaped(self, name: str, *shape: int) -> NDArray[np.float64] | None:
        """Return an array in `shape`. It may be stored with other axes of length 1, or as one value for all."""
        if (values := self.array(name)) is None:
            return None
        if values.size == 1:
            return np.full(shape, values.item())
        if values.squeeze().shape != tuple(size for size in shape if size != 1):
            raise ValueError(f"{self.prefix}{name} has the shape {values.shape}, where its channel data needs {shape}")
        return values.reshape(shape)

    def number(self, name: str) -> float | None:
        """Return a number, which may be repeated for each transmit."""
        if (values := self.array(name)) is None:
            return None
        if len(distinct := np.unique(values)) > 1:
            raise ValueError(f"{self.prefix}{name} has several values, where all transmits must share one")
        return float(distinct[0])

    def absent(self, *names: str) -> list[str]:
        """Return the full names of those arrays that the file lacks."""
        return [self.prefix + name for name in names if self.prefix + name not in self.arrays]


def as_text(codes: NDArray[np.float64] | None) -> str:
    """Return the text that MATLAB stored as character codes, or "" for None."""
    return "" if codes is None else "".join(chr(int(code)) for code in codes.ravel())


def gap_of(absent: list[str]) -> str:
    """Return the `Recording.gap` that names the absent settings, or "" if there are none."""
    return f"The file has no {listed(absent)}. Save it again with what it lacks." if absent else ""


def listed(names: list[str]) -> str:
    """Return names as the text "a, b or c"."""
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
