"""The MUX-USCT engine: it checks a frame, runs the model, and judges whether to trust the map."""

import time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.engines.engine import Engine, as_array
from usct_edge.runtime.models.mux import uncertainty
from usct_edge.runtime.models.mux.frames import by_path, expected, frame_shapes
from usct_edge.runtime.models.mux.geometry_checks import FrameCheck
from usct_edge.runtime.models.mux.health import Health, assess
from usct_edge.runtime.models.mux.image import checked_colour_range
from usct_edge.runtime.models.mux.limits import DEAD_DB, NOISY_DB, Limits
from usct_edge.runtime.models.mux.manifest import MuxManifest
from usct_edge.runtime.models.mux.result import Result
from usct_edge.runtime.models.mux.synthetic import synthetic_frame


class MuxEngine(Engine):
    """It turns one frame of waveforms into a `Result`, with a map in m/s and the health of every element."""

    manifest: MuxManifest
    sample_axes = "path, source, time, receiver"
    setting_names = "limits", "colour_range_m_s"

    def __init__(
        self, backend: Backend, limits: Limits | None = None, colour_range_m_s: tuple[float, float] | None = None
    ) -> None:
        super().__init__(backend)
        if not isinstance(limits, Limits | None):
            raise UsctError(f"limits is a {type(limits).__name__}. Pass Limits, such as Limits(weak_db=-4).")
        self.geometry, self.limits = self.manifest.geometry, limits or Limits()
        self.colour_range_m_s = checked_colour_range(colour_range_m_s)
        self._check = FrameCheck(self.geometry)

    @staticmethod
    def test_frame(manifest: MuxManifest) -> NDArray[np.float32]:
        return synthetic_frame(manifest.geometry)

    def __call__(self, frame: ArrayLike) -> Result:
        began = time.perf_counter()
        frame, outputs, _ = self.within_range(self.prepared(frame))
        health = assess(outputs, self.geometry, self.limits)
        if health.verdict != "unusable" and (found := self._check.diagnose(frame, outputs, health)):
            health = health.unusable_for(found)
        if health.code is not None:
            raise FrameError(
                health.code, f"The frame is unusable: {health.reason}.", f"Remedy: {health.action}.", health
            )
        if health.verdict == "degraded" and self._let_in_failed(health):
            outputs = self.outputs(self._silenced(frame, health))
        maps = outputs["sos"], outputs.get(uncertainty.OUTPUT)
        if not all(values is None or np.isfinite(values).all() for values in maps):
            raise FrameError(Code.ENGINE_FAILED, "The model gave NaN for this frame.", "Acquire it again.", health)
        latency_ms = 1e3 * (time.perf_counter() - began)
        return Result(
            *maps, health, outputs["attention"], outputs["routing"], latency_ms, self.geometry, self.colour_range_m_s
        )

    def prepared(self, frame: ArrayLike) -> NDArray[Any]:
        frame, shapes = as_array(frame), frame_shapes(self.geometry)
        if frame.dtype.kind not in "fiu":
            raise FrameError(
                Code.WRONG_TYPE,
                f"The frame holds {frame.dtype} values.",
                "Pass real RF samples, as floats or integers.",
            )
        if frame.shape not in shapes:
            remedy = "Pass one frame at a time." if frame.shape[1:] in shapes else "Put the axes in that order."
            raise FrameError(
                Code.WRONG_SHAPE,
                f"The frame's shape is {frame.shape}, but this model takes {expected(self.geometry)}.",
                remedy,
            )
        return by_path(frame, self.geometry)

    def _let_in_failed(self, health: Health) -> bool:
        """The edge graph leaves out what fails the built-in limits. The rest takes a second pass."""
        return any(
            (
                ~kind.live & (self.manifest.preset != "edge" or (kind.snr_db >= NOISY_DB) & (kind.level_db >= DEAD_DB))
            ).any()
            for kind in (health.transmitters, health.receivers)
        )

    def _silenced(self, frame: NDArray[Any], health: Health) -> NDArray[Any]:
        fires, listens = self.geometry.fires, self.geometry.listens
        return frame * (health.transmitters.live[fires, :, None, None] & health.receivers.live[listens, None, None])
