"""A denoised frame, and how bright it is shown."""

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
STEADY_FRAMES = 31
DARKEST_PEAK_DB = -3.0  # so that a new scene with no bright point is not dark until the old one is forgotten
MOST_LOOKED_AT = 16_384  # pixels, for a frame's mean


@dataclass(frozen=True)
class Result:
    iq: NDArray[np.complex64]  # (N, H, W), in the input's scale
    under_peak_db: NDArray[np.float32] = field(repr=False)  # (H, W): the compound's envelope, from -120 to 0
    dynamic_range_db: float
    health: checks.Health
    latency_ms: float
    peak_db: float = 0.0  # where the brightest pixel is shown

    @cached_property
    def bmode(self) -> NDArray[np.float32]:
        """(H, W), in dB over the `reference`, and no lower than -dynamic_range_db."""
        return np.maximum(self.under_peak_db + np.float32(self.peak_db), np.float32(-self.dynamic_range_db))

    @property
    def reference(self) -> float:
        """The compound's magnitude at 0 dB, in the input's scale."""
        row, column = np.unravel_index(self.under_peak_db.argmax(), self.under_peak_db.shape)
        return float(abs(self.iq[:, row, column].mean(dtype=complex))) / 10 ** (self.peak_db / 20)

    @property
    def array(self) -> NDArray[np.complex64]:
        return self.iq

    def image(self, grid: Grid | None = None) -> Image:
        window = -self.dynamic_range_db, 0
        return Image(self.bmode, grid, Scale("B-mode", "dB", *window, GREYS, window, 0.01, is_bmode=True), "Denoised")

    def unprocessed(self, samples: NDArray[Any], grid: Grid | None) -> Image:
        envelope = np.hypot(*np.moveaxis(checks.as_pairs(samples).mean(0, np.float32), 2, 0))
        share = (envelope / self.reference).clip(10 ** (-self.dynamic_range_db / 20))
        return replace(self.image(grid), values=20 * np.log10(share), title="Raw")

    def against(self, reference: float) -> "Result":
        return replace(self, peak_db=self.peak_db + 20 * math.log10(self.reference / reference))


class SteadyBrightness:
    """The state of one cine. It puts 0 dB as far above each frame's mean as recent peaks have usually been.

    A glint then leaves the rest of the cine as bright as it was, and a change of overall gain still has no effect.
    """

    def __init__(self) -> None:
        self.headrooms_db: deque[float] = deque(maxlen=STEADY_FRAMES)  # each frame's peak over its mean

    def __call__(self, result: Result) -> Result:
        """Take the next result of the cine, and return it with its brightness steadied."""
        every = math.ceil(math.sqrt(result.under_peak_db.size / MOST_LOOKED_AT))
        headroom_db = -20 * math.log10(np.exp(result.under_peak_db[::every, ::every] * (math.log(10) / 20)).mean())
        self.headrooms_db.append(headroom_db)
        return replace(result, peak_db=max(headroom_db - median_low(self.headrooms_db), DARKEST_PEAK_DB))
