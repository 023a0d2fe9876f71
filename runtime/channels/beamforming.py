"""The settings of a beamformer, and the array type that carries them with a frame of channel data."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.channels.grouping import transmit_groups
from usct_edge.runtime.channels.sequence import PulseSequence
from usct_edge.runtime.core.grid import Grid


class Beamforming(msgspec.Struct, frozen=True, cache_hash=True):
    """Everything that decides the image of a frame of channel data."""

    sequence: PulseSequence
    grid: Grid
    f_number: float  # of the receive aperture; 0 uses every element
    apertures: int  # With more sub-apertures than transmits, each transmit is split into interleaved receive elements.
    negate_q: bool = False

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The (N, H, W) shape of the beamformed IQ."""
        return self.apertures, len(self.grid.rows_m), len(self.grid.columns)

    @property
    def receive_groups(self) -> int:
        """The number of sub-apertures that one transmit is split into. Element e is in group e modulo this."""
        return max(1, self.apertures // self.sequence.shape[0])

    @property
    def first_apertures(self) -> NDArray[np.int64]:
        """The sub-aperture of each transmit's first receive group."""
        return transmit_groups(self.sequence.shape[0], self.apertures // self.receive_groups) * self.receive_groups


class Channels(np.ndarray[Any, Any]):
    """One frame of channel data, (transmit, sample, element): a NumPy array that knows its `beamforming`."""

    beamforming: Beamforming

    def __new__(cls, samples: ArrayLike, beamforming: Beamforming) -> "Channels":
        """Wrap real RF, complex IQ, or I and Q along a last axis of 2, with no copy."""
        channels = np.asarray(samples).view(cls)
        channels.beamforming = beamforming
        return channels

    def __array_finalize__(self, source: Any) -> None:
        if hasattr(source, "beamforming"):  # Copies, views and the results of arithmetic keep it.
            self.beamforming = source.beamforming

    def __reduce__(self) -> tuple[Any, ...]:
        return Channels, (np.asarray(self), self.beamforming)
