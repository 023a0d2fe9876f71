"""The MUX-USCT engine, which checks a frame, runs the model, and decides whether the map can be trusted."""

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
from usct_edge.runtime.models.mux.gap_check import GapCheck
from usct_edge.runtime.models.mux.geometry_checks import FrameCheck
from usct_edge.runtime.models.mux.health import Health, assess
from usct_edge.runtime.models.mux.image import checked_colour_range
from usct_edge.runtime.models.mux.limits import DEAD_DB, NOISY_DB, Limits
from usct_edge.runtime.models.mux.manifest import MuxManifest
from usct_edge.runtime.models.mux.result import Result
from usct_edge.runtime.models.mux.synthetic import synthetic_frame


class MuxEngine(Engine):
    """An engine that turns one frame of waveforms into a `Result`, with a map in m/s and every element's health."""

    manifest: MuxManifest
    sample_axes = "path, source, time, receiver"
    setting_names = "limits", "colour_range_m_s"

    def __init__(
        self, backend: Backend, limits: Limits | None = None, colour_range_m_s: tuple[float, float] | None = None
    ) -> None:
        super().__init__(backend)
        if not isinstance(limits, Limits | None):
            raise UsctError(f"limits is a {type(limits).__name__}. Pass Limits, such as Limits(weak_db=-4).")
        self.geometry = self.manifest.geometry
        self.limits = limits or Limits()
        self.colour_range_m_s = checked_colour_range(colour_range_m_s)
        self._check = FrameCheck(self.geometry)
        self._gaps = GapCheck(self.geometry)

    @staticmethod
    def test_frame(manifest: MuxManifest) -> NDArray[np.float32]:
        return synthetic_frame(manifest.geometry)

    def __call__(self, frame: ArrayLike) -> Result:
        began = time.perf_counter()
        frame, outputs, _ = self.within_range(self.prepared(frame))
        health = assess(outputs, self.geometry, self.limits)
        # A gap is looked for first, because it can make a frame fail the other checks for a wrong reason.
        if found := self._gaps.diagnose(frame, health.transmitters.live[self.geometry.fires]):
            health = health.unusable_for(found)
        if health.verdict != "unusable" and (found := self._check.diagnose(frame, outputs, health)):
            health = health.unusable_for(found)
        if health.code is not None:
            raise FrameError(
                health.code, f"The frame is unusable: {health.reason}.", f"Remedy: {health.action}.", health
            )
        if health.verdict == "degraded" and self._used_failed_elements(health):
            outputs = self.outputs(self._zero_failed_elements(frame, health))
        maps = outputs["sos"], outputs.get(uncertainty.OUTPUT)
        if not all(values is None or np.isfinite(values).all() for values in maps):
            raise FrameError(Code.ENGINE_FAILED, "The model gave NaN for this frame.", "Acquire it again.", health)
        latency_ms = 1e3 * (time.perf_counter() - began)
        return Result(
            *maps, health, outputs["attention"], outputs["routing"], latency_ms, self.geometry, self.colour_range_m_s
        )

    def prepared(self, frame: ArrayLike) -> NDArray[Any]:
        frame = as_array(frame)
        shapes = frame_shapes(self.geometry)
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

    def _used_failed_elements(self, health: Health) -> bool:
        """Return whether the graph used a failed element, so that the frame needs a second pass without it.

        Only the edge graph masks elements itself, and only those that fail the built-in limits.
        """
        return any(
            (
                ~elements.live
                & (self.manifest.preset != "edge" or (elements.snr_db >= NOISY_DB) & (elements.level_db >= DEAD_DB))
            ).any()
            for elements in (health.transmitters, health.receivers)
        )

    def _zero_failed_elements(self, frame: NDArray[Any], health: Health) -> NDArray[Any]:
        fires, listens = self.geometry.fires, self.geometry.listens
        return frame * (health.transmitters.live[fires, :, None, None] & health.receivers.live[listens, None, None])
