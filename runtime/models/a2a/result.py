"""The result of denoising one frame, and the control of its displayed brightness."""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.core.image import SHADES, Image, Scale
from usct_edge.runtime.models.a2a import checks

GREYS = np.linspace((0, 0, 0), 255, SHADES).round().astype(np.uint8).tobytes()
STEADY_FRAMES = 31  # the length of the running median
DARKEST_PEAK_DB = -3.0  # This keeps a new scene with no bright point from being dark while the history catches up.
MEAN_SAMPLE_PIXELS = 16_384  # A frame's mean is estimated from about this many pixels at most.


@dataclass(frozen=True)
class Result:
    """One denoised frame, with its B-mode image and the probe's health."""

    iq: NDArray[np.complex64]  # (N, H, W), in the input's scale
    under_peak_db: NDArray[np.float32] = field(
        repr=False
    )  # (H, W): the compound's envelope with its gain by depth, at most 0 dB
    dynamic_range_db: float
    health: checks.Health
    latency_ms: float
    peak_db: float = 0.0  # the B-mode level of the brightest pixel
    depth_gain_db: NDArray[np.float32] | None = field(
        default=None, repr=False
    )  # (H, 1); it applies to the B-mode alone
    beamformed: NDArray[np.complex64] | None = field(default=None, repr=False)  # a channel frame's IQ before denoising
    grid: Grid | None = field(default=None, repr=False)  # of a channel frame's image

    @cached_property
    def bmode(self) -> NDArray[np.float32]:
        """The (H, W) B-mode image in dB relative to `reference`, clipped below at -dynamic_range_db."""
        return np.maximum(self.under_peak_db + np.float32(self.peak_db), np.float32(-self.dynamic_range_db))

    @property
    def reference(self) -> float:
        """The compound's magnitude at 0 dB where the gain by depth is 0, in the input's scale."""
        row, column = np.unravel_index(self.under_peak_db.argmax(), self.under_peak_db.shape)
        gain_db = 0 if self.depth_gain_db is None else self.depth_gain_db[row].item()
        return float(abs(self.iq[:, row, column].mean(dtype=complex))) * 10 ** ((gain_db - self.peak_db) / 20)

    @property
    def array(self) -> NDArray[np.complex64]:
        """The denoised IQ, complex (N, H, W)."""
        return self.iq

    def image(self, grid: Grid | None = None) -> Image:
        """Return the denoised B-mode as an image to display, on the frame's grid."""
        window = -self.dynamic_range_db, 0
        scale = Scale("B-mode", "dB", *window, GREYS, window, 0.01, is_bmode=True)
        return Image(self.bmode, self.grid or grid, scale, "Denoised")

    def unprocessed(self, samples: NDArray[Any], grid: Grid | None) -> Image:
        """Return the B-mode of the input `samples` before denoising, on the same scale as this result."""
        pairs = checks.as_pairs(samples if self.beamformed is None else self.beamformed)
        envelope = np.hypot(*np.moveaxis(pairs.mean(0, np.float32), 2, 0))
        if self.depth_gain_db is not None:
            envelope *= 10 ** (self.depth_gain_db / 20)
        share = (envelope / self.reference).clip(10 ** (-self.dynamic_range_db / 20))
        return replace(self.image(grid), values=20 * np.log10(share), title="Raw")

    def with_depth_gain(self, gain_db: NDArray[np.float32]) -> "Result":
        """Return a copy whose B-mode has this (H, 1) gain."""
        levels_db = self.under_peak_db + gain_db
        levels_db -= levels_db.max()
        return replace(self, under_peak_db=levels_db, depth_gain_db=gain_db)

    def against(self, reference: float) -> "Result":
        """Return a copy in which the magnitude `reference`, in the input's scale, is shown as 0 dB."""
        return replace(self, peak_db=self.peak_db + 20 * math.log10(self.reference / reference))


class SteadyBrightness:
    """The brightness control of one cine. It sets 0 dB at the frame's mean plus the median recent peak-to-mean ratio.

    A brief bright reflection then does not darken the image, and a change of overall gain still has no effect.
    """

    def __init__(self) -> None:
        self.headrooms_db: deque[float] = deque(maxlen=STEADY_FRAMES)  # each frame's peak-to-mean ratio

    def __call__(self, result: Result) -> Result:
        """Take the next result of the cine, and return it with its brightness steadied."""
        stride = math.ceil(math.sqrt(result.under_peak_db.size / MEAN_SAMPLE_PIXELS))
        headroom_db = -20 * math.log10(np.exp(result.under_peak_db[::stride, ::stride] * (math.log(10) / 20)).mean())
        self.headrooms_db.append(headroom_db)
        return replace(result, peak_db=max(headroom_db - median_low(self.headrooms_db), DARKEST_PEAK_DB))
