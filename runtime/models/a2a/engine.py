"""The A2A engine, which checks a frame of sub-aperture IQ or channel data, and returns denoised IQ and a B-mode."""

import time
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.channels.beamforming import Beamforming, Channels
from usct_edge.runtime.channels.screening import ChannelHealth
from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.models.a2a import checks
from usct_edge.runtime.models.a2a.depth_gain import depth_gain_db
from usct_edge.runtime.models.a2a.limits import DYNAMIC_RANGE_DB, WIDEST_RANGE_DB
from usct_edge.runtime.models.a2a.manifest import A2AManifest
from usct_edge.runtime.models.a2a.result import Result

BEAMFORMED = "beamformed"  # the further output of a graph that starts with a beamformer
TEST_SHAPE = 4, 45, 59
SINGLE_PRECISION = 1e-30, 1e36  # A frame whose peak is within these limits keeps its dynamic range in complex64.


class A2AEngine(Engine):
    """An engine that turns one frame into a denoised `Result`.

    A frame is IQ, complex (N, H, W) or real (N, H, W, 2), or else `Channels`, which it beamforms on the CPU.
    """

    manifest: A2AManifest
    sample_axes = checks.SAMPLE_AXES
    setting_names = "dynamic_range_db", "reference", "depth_gain"

    def __init__(
        self,
        backend: Backend,
        dynamic_range_db: float = DYNAMIC_RANGE_DB,
        reference: float | str = "steady",
        depth_gain: bool | None = None,
    ) -> None:
        """Take over a back end. `depth_gain` levels the B-mode by depth; None does so for channel data only."""
        super().__init__(backend)
        if not (isinstance(dynamic_range_db, int | float | np.number) and 1 <= dynamic_range_db <= WIDEST_RANGE_DB):
            raise UsctError(f"The dynamic range is {dynamic_range_db!r}. Choose from 1 to {WIDEST_RANGE_DB:g} dB.")
        if reference not in ("steady", "peak") and (isinstance(reference, str) or not 0 < reference < np.inf):
            raise UsctError(f"The reference is {reference!r}. Choose steady, peak, or the magnitude to show as 0 dB.")
        self.dynamic_range_db = float(dynamic_range_db)
        self.reference = reference
        self.depth_gain = depth_gain

    @staticmethod
    def test_frame(manifest: A2AManifest) -> NDArray[np.float32]:
        return _test_frame(manifest.apertures or TEST_SHAPE[0]).copy()

    def prepared(self, frame: ArrayLike) -> NDArray[Any]:
        return self._screened(frame)[0]

    def _screened(self, frame: ArrayLike) -> tuple[NDArray[Any], ChannelHealth | None]:
        """Return the `prepared` frame, and the health of its channels if it has any."""
        pairs, channel_health = checks.as_iq(frame)
        if self.manifest.apertures not in (None, len(pairs)):
            raise FrameError(
                Code.WRONG_SHAPE,
                f"The frame has {len(pairs)} sub-apertures, but this model was fitted to {self.manifest.apertures}.",
                "Fit it again, or use the edge preset, which takes any number.",
            )
        return pairs, channel_health

    def _beamforming_of(self, frame: ArrayLike) -> Beamforming | None:
        return frame.beamforming if isinstance(frame, Channels) else None

    def __call__(self, frame: ArrayLike) -> Result:
        began = time.perf_counter()
        prepared, channel_health = self._screened(frame)
        scaled, outputs, scale = self.within_range(prepared)
        pairs = outputs.get(BEAMFORMED, scaled)
        health = checks.examine(pairs, channel_health)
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
        result = Result(iq, outputs["bmode_db"], self.dynamic_range_db, health, 0.0)
        if beamforming := self._beamforming_of(frame):
            beamformed = pairs.view(np.complex64)[..., 0]
            beamformed = beamformed if scale == 1 else beamformed * np.float32(scale)
            result = replace(result, beamformed=beamformed, grid=beamforming.grid)
        if self.depth_gain or (self.depth_gain is None and beamforming):
            down = -1 if result.grid and result.grid.rows_m[0] > result.grid.rows_m[-1] else 1
            result = result.with_depth_gain(depth_gain_db(pairs[:, ::down])[::down])
        result = replace(result, latency_ms=1e3 * (time.perf_counter() - began))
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
