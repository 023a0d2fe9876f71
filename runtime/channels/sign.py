"""Finding the sign of Q, which differs between scanners and is seldom stated."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.beamformer import beamformer_for
from usct_edge.runtime.channels.beamforming import Channels
from usct_edge.runtime.channels.defaults import beamforming_of
from usct_edge.runtime.channels.options import NO_OPTIONS
from usct_edge.runtime.channels.screening import screened
from usct_edge.runtime.core.errors import FrameError

MAX_FRAMES = 4
CLEAR_RATIO = 1.15  # One sign must be this much sharper. Uniform speckle from one transmit looks alike with both.
BAND_ROWS = 32


def has_wrong_sign(frames: Iterable[Channels]) -> bool:
    """Return whether the first frame that focuses clearly better with one sign of Q does so with Q negated.

    The whole recorded field is compared, so that the answer does not depend on the user's grid.
    """
    for frame in islice(frames, MAX_FRAMES):
        try:
            samples, _ = screened(frame)
        except FrameError:
            continue
        beamformer = beamformer_for(beamforming_of(frame.beamforming.sequence, NO_OPTIONS))
        samples = samples / abs(samples).max()
        as_stated, negated = _sharpness(
            np.stack([beamformer(samples * np.array([1, q], np.float32)).mean(0) for q in (1, -1)])
        )
        if max(as_stated, negated) > CLEAR_RATIO * min(as_stated, negated):
            return bool(negated > as_stated)
    return False


def _sharpness(compounds: NDArray[np.complex64]) -> NDArray[np.float64]:
    """Return each image's sum of squared intensity, after a gain by depth that is the same for all.

    Focus gathers an echo's energy into fewer pixels and adds transmits in phase, and both raise this sum.
    """
    bands = np.array_split(abs(compounds).astype(float) ** 2, max(1, compounds.shape[1] // BAND_ROWS), 1)
    floor = 0.01 * np.mean([band.mean() for band in bands])  # Bands with no echoes do not count.
    return np.sum([((band / (band.mean() + floor)) ** 2).sum((1, 2)) for band in bands], 0)
