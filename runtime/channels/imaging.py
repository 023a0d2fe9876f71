"""From a frame of channel data to its image and health."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.beamforming import Channels
from usct_edge.runtime.channels.screening import ChannelHealth, screened
from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code


class Beamformed(NamedTuple):
    """One frame's baseband IQ, complex (N, H, W), and the health of its channels."""

    iq: NDArray[np.complex64]
    health: ChannelHealth


def beamform(frame: Channels) -> Beamformed:
    """Beamform one frame without its dead and noisy channels. Raises FrameError if it is damaged."""
    from usct_edge.runtime.channels.beamformer import beamformer_for  # Importing Numba is slow.

    if not isinstance(frame, Channels):
        raise FrameError(Code.WRONG_TYPE, "The frame has no pulse sequence.", "Pass Channels(frame, scan.beamforming).")
    samples, health = screened(frame)
    return Beamformed(beamformer_for(frame.beamforming)(samples), health)
