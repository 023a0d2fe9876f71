"""The A2A engine, which checks a frame of sub-aperture IQ and returns it denoised, with its B-mode image."""

import time
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.models.a2a import checks
from usct_edge.runtime.models.a2a.limits import DYNAMIC_RANGE_DB, WIDEST_RANGE_DB
from usct_edge.runtime.models.a2a.manifest import A2AManifest
from usct_edge.runtime.models.a2a.result import Result

TEST_SHAPE = 4, 45, 59
SINGLE_PRECISION = 1e-30, 1e36  # A frame whose peak is within these limits keeps its dynamic range in complex64.


class A2AEngine(Engine):
    """An engine that turns one IQ frame, complex (N, H, W) or real (N, H, W, 2), into a denoised `Result`."""

    manifest: A2AManifest
    sample_axes = checks.SAMPLE_AXES
    setting_names = "dynamic_range_db", "reference"

    def __init__(
        self, backend: Backend, dynamic_range_db: float = DYNAMIC_RANGE_DB, reference: float | str = "steady"
    ) -> None:
        super().__init__(backend)
        if not (isinstance(dynamic_range_db, int | float | np.number) and 1 <= dynamic_range_db <= WIDEST_RANGE_DB):
            raise UsctError(f"The dynamic range is {dynamic_range_db!r}. Choose from 1 to {WIDEST_RANGE_DB:g} dB.")
        if reference not in ("steady", "peak") and (isinstance(reference, str) or not 0 < reference < np.inf):
            raise UsctError(f"The reference is {reference!r}. Choose steady, peak, or the magnitude to show as 0 dB.")
        self.dynamic_range_db = float(dynamic_range_db)
        self.reference = reference

    @staticmethod
    def test_frame(manifest: A2AManifest) -> NDArray[np.float32]:
        return _test_frame(manifest.apertures or TEST_SHAPE[0]).copy()

    def prepared(self, frame: ArrayLike) -> NDArray[Any]:
        pairs = checks.as_pairs(frame)
        if self.manifest.apertures not in (None, len(pairs)):
            raise FrameError(
                Code.WRONG_SHAPE,
                f"The frame has {len(pairs)} sub-apertures, but this model was fitted to {self.manifest.apertures}.",
                "Fit it again, or use the edge preset, which takes any number.",
            )
        return pairs

    def __call__(self, frame: ArrayLike) -> Result:
        began = time.perf_counter()
        pairs, outputs, scale = self.within_range(self.prepared(frame))
        health = checks.examine(pairs)
        iq = outputs["denoised"].view(np.complex64)[..., 0]
        if not np.isfinite(outputs["bmode_db"].sum()):
            raise FrameError(Code.ENGINE_FAILED, "The model gave NaN for this frame.", "Acquire it again.", health)
        if scale != 1:
            if not SINGLE_PRECISION[0] < scale < SINGLE_PRECISION[1]:
                raise FrameError(
                    Code.OUT_OF_RANGE,
                    f"The frame peaks at {scale:.1e}, too near the ends of complex64's range.",
                    "Scale it nearer to 1.",
                )
            iq = iq * np.float32(scale)
        result = Result(iq, outputs["bmode_db"], self.dynamic_range_db, health, 1e3 * (time.perf_counter() - began))
        return result if isinstance(self.reference, str) else result.against(self.reference)


@cache
def _test_frame(apertures: int) -> NDArray[np.float32]:
    """Return a noisy (N, H, W, 2) frame with one bright and one faint disc of speckle, and a corner of zeros."""
    height, width = TEST_SHAPE[1:]
    random = np.random.RandomState(0)  # NumPy promises that this generator's numbers never change.
    z, x = np.ogrid[:height, :width]
    white = random.standard_normal((height + 1, width + 2, 2))
    speckle = sum(white[down : down + height, across : across + width] for down in (0, 1) for across in (0, 1, 2))
    strength = (np.hypot(z - 25, x - 20) < 14) + 0.25 * (np.hypot(z - 14, x - 46) < 9)
    frame = strength[..., None] * speckle + 0.7 * random.standard_normal((apertures, height, width, 2))
    return (frame * (z + x > 9)[..., None]).astype(np.float32)
