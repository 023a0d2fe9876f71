"""One set of IQ in a file, with what the file says of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.axes import Axes
from usct_edge.runtime.readers.array_like import Array

Arrays = Mapping[str, Array]
PIXEL = "pixel"  # z and x as one axis
PART_NAMES = {"I": "Q", "i": "q", "real": "imag", "Real": "Imag", "re": "im", "Re": "Im", "r": "i"}


@dataclass
class IqArray:
    name: str
    parts: list[Array]  # one array, or I and Q apart
    grid: Callable[[int, int], Grid | None]  # from H and W
    axes: Axes | None = None  # where the format settles them
    pixels: tuple[int, int, str] | None = None  # H, W and NumPy's order, to unfold a PIXEL axis by
    refusal: str | None = None  # why it is of no use to A2A
    newest: int | None = None  # frame, if they lie in a ring buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    @property
    def is_complex(self) -> bool:
        return len(self.parts) == 2 or self.parts[0].dtype.kind == "c" or bool(self.parts[0].dtype.names)

    def read(self, index: Any) -> list[NDArray[Any]]:
        """As one array, or as I and Q."""
        values = [np.asarray(part[index]) for part in self.parts]
        if names := values[0].dtype.names:
            return [values[0][name] for name in sorted(names, key=lambda name: PART_NAMES.get(name) not in names)]
        return values
