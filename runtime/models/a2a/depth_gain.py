"""The B-mode's gain by depth, for scans that were recorded with too little time-gain compensation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BANDS = 12
BAND_ROWS, COLUMNS = 12, 64  # the pixels that are examined in each band
TISSUE_QUANTILE = 0.7  # A cyst or a shadow may fill much of a band, and a wire or a wall fills little of it.
ALLOWED_FALL_DB = 8.0  # Layers of tissue differ by this much, and a scanner's own compensation leaves as much.
STEEPEST_DB = 6.0  # from one band to the next; attenuation is no steeper at any usual depth and frequency
MAX_GAIN_DB = 45.0


def depth_gain_db(pairs: NDArray[Any]) -> NDArray[np.float32]:
    """Return the (H, 1) gain that levels the compound of (N, H, W, 2) IQ whose rows go downwards. It never falls.

    It is 0 for a level scan. It does not lift a dark layer that has brighter tissue under it, and it stops rising
    where the echoes have sunk under the noise.
    """
    _, height, width, _ = pairs.shape
    rows = np.linspace(0, height - 1, BANDS * BAND_ROWS).round().astype(int)
    compound = pairs[:, rows, :: 1 + width // COLUMNS].sum(0, np.float32)
    envelope = np.sort(np.hypot(compound[..., 0], compound[..., 1]).reshape(BANDS, -1))
    in_view = np.count_nonzero(envelope, 1)  # A scan-converted sector has zeros around it.
    levels = envelope[range(BANDS), -1 - ((1 - TISSUE_QUANTILE) * in_view).astype(int)].astype(float)
    levels_db = 20 * np.log10(levels + 1e-300)
    steps_db = -np.diff(np.maximum.accumulate(levels_db[::-1])[::-1], prepend=levels_db.max())
    gains_db = (np.cumsum(steps_db.clip(0, STEEPEST_DB)) - ALLOWED_FALL_DB).clip(0, MAX_GAIN_DB)
    smooth_db = np.convolve(np.pad(gains_db, 1, "edge"), [0.25, 0.5, 0.25], "valid")
    return np.interp(np.arange(height), rows.reshape(BANDS, -1).mean(1), smooth_db).astype(np.float32)[:, None]
