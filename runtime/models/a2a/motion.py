"""Detection of tissue that moved so far between transmits that their sum cancels it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

PATCHES = 12  # along each axis
PATCH_SIDE = 5  # the pixels that are examined along each side of a patch
MIN_COHERENCE = 0.75  # between consecutive sub-apertures
CANCELLED_DB = -6.0
BRIGHT_DB = -10.0  # relative to the brightest patch of its row of patches
VISIBLE_DB = -30.0  # relative to the brightest patch of the frame
MIN_BRIGHT_PATCHES = 12  # With fewer, the scene is of wires, whose side lobes a compound is meant to cancel.
MAX_CANCELLED_SHARE = 0.15
# The grating lobes of interleaved receive elements also cancel, with a phase step that is a multiple of 2 pi / N.
LOBE_WITHIN_RAD = 0.15
MAX_LOBE_SHARE = 0.5  # They never fill more of the bright patches than this.


def cancelled_share(frame: NDArray[Any]) -> float:
    """Return the share of the bright patches of an (N, H, W, 2) frame that motion has dimmed in its compound.

    Axial motion turns the phase by the same angle from each transmit to the next. So the sub-apertures of such a patch
    are coherent in pairs and yet cancel, which neither noise nor separate parts of an aperture do.
    """
    apertures, height, width, _ = frame.shape
    side = PATCHES * PATCH_SIDE
    if min(height, width) < side:
        return 0.0
    rows, columns = (np.arange(side) * size // side for size in (height, width))
    pixels = frame[:, rows[:, None], columns].astype(np.result_type(frame, np.float32))
    iq = (pixels / (abs(pixels).max() or 1)).astype(np.float32).view(np.complex64)
    iq = iq.reshape(apertures, PATCHES, PATCH_SIDE, PATCHES, PATCH_SIDE).transpose(1, 3, 0, 2, 4)
    iq = iq.reshape(PATCHES, PATCHES, apertures, -1)
    covariance = iq @ iq.conj().swapaxes(2, 3)
    power = np.trace(covariance, 0, 2, 3).real / apertures
    is_bright = power > np.maximum(
        power.max(1, keepdims=True) * 10 ** (BRIGHT_DB / 10), power.max() * 10 ** (VISIBLE_DB / 10)
    )
    step = np.trace(covariance, 1, 2, 3) / (apertures - 1)
    is_coherent = abs(step) > MIN_COHERENCE * power
    is_cancelled = covariance.sum((2, 3)).real / apertures**2 < power * 10 ** (CANCELLED_DB / 10)
    is_cancelled &= is_bright & is_coherent
    is_lobe = abs(np.angle(np.exp(1j * apertures * np.angle(step)))) / apertures < LOBE_WITHIN_RAD
    shares = [
        np.count_nonzero(each) / max(MIN_BRIGHT_PATCHES, int(is_bright.sum()))
        for each in (is_cancelled, is_cancelled & ~is_lobe)
    ]
    return float(shares[0] if shares[0] > MAX_LOBE_SHARE else shares[1])
