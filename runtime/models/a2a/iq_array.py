"""The description of one IQ array in a file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.axes import Axes
from usct_edge.runtime.readers.array_like import Array, i_then_q

Arrays = Mapping[str, Array]
PIXEL = "pixel"  # the name of an axis that holds z and x flattened together


@dataclass
class IqArray:
    """One IQ array in a file, with the layout and grid that the file's format gives for it."""

    name: str
    parts: list[Array]  # one array, or separate I and Q arrays
    grid: Callable[[int, int], Grid | None] = lambda height, width: None  # takes H and W
    axes: Axes | None = None  # set if the file's format defines the axes
    pixels: tuple[int, int, str] | None = None  # H, W and the order ("C" or "F") for reshaping a PIXEL axis
    refusal: str | None = None  # why A2A cannot use this array
    is_buffer: bool = False  # whether it is a Verasonics InterBuffer, whose pages may have any purpose
    newest: int | None = None  # the index of the newest frame, if the frames are in a ring buffer

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the stored array, or of each of I and Q."""
        return self.parts[0].shape

    @property
    def is_complex(self) -> bool:
        """Whether the values are complex: a complex type, a record of I and Q, or two separate arrays."""
        return len(self.parts) == 2 or self.parts[0].dtype.kind == "c" or bool(self.parts[0].dtype.names)

    @property
    def could_be_iq(self) -> bool:
        """Whether the type and the number of axes allow sub-aperture IQ."""
        if self.pixels:
            return True
        return len(self.shape) > 2 if self.is_complex else len(self.shape) > 3 and 2 in self.shape

    def read(self, index: Any) -> list[NDArray[Any]]:
        """Read the values at `index`. Return a list of one array, or [I, Q] if they are separate arrays or fields."""
        values = [np.asarray(part[index]) for part in self.parts]
        if names := values[0].dtype.names:
            return [values[0][name] for name in i_then_q(names)]
        return values
