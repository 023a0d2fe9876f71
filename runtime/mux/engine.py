"""The MUX-USCT engine: it checks a frame, runs the model, and judges whether to trust the map."""

import time
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.engine import ElementRow, Engine, as_array
from usct_edge.runtime.errors import FrameError, UsctError
from usct_edge.runtime.formats import SHARED, Format
from usct_edge.runtime.grid import Grid
from usct_edge.runtime.mux import consistency, uncertainty
from usct_edge.runtime.mux.frames import Stack, by_path, expected, frame_shapes, open_frames
from usct_edge.runtime.mux.health import STATES, Health, assess
from usct_edge.runtime.mux.image import checked_colour_range, map_grid
from usct_edge.runtime.mux.limits import DEAD_DB, NOISY_DB, Limits
from usct_edge.runtime.mux.manifest import MuxManifest
from usct_edge.runtime.mux.result import Result
from usct_edge.runtime.mux.synthetic import synthetic_frame


class MuxEngine(Engine):
    manifest: MuxManifest
    own_formats: ClassVar = {
        "npz": Format(".npz", "usct_edge.runtime.mux.formats:write_npz"),
        "mat": Format(".mat", "usct_edge.runtime.mux.formats:write_mat"),
        "attention": Format(".attention.png", "usct_edge.runtime.mux.figures:write_attention"),
        **{f"{name}-uncertainty": kind.for_uncertainty() for name, kind in SHARED.items()},
    }
    sample_axes = "path, source, time, receiver"

    def __init__(
        self, backend: Backend, limits: Limits | None = None, colour_range_m_s: tuple[float, float] | None = None
    ) -> None:
        super().__init__(backend)
        if not isinstance(limits, Limits | None):
            raise UsctError(f"limits is a {type(limits).__name__}. Pass Limits, such as Limits(weak_db=-4).")
        self.geometry, self.limits = self.manifest.geometry, limits or Limits()
        self.colour_range_m_s = checked_colour_range(colour_range_m_s)
        self._check = consistency.FrameCheck(self.geometry)

    @staticmethod
    def test_frame(manifest: MuxManifest) -> NDArray[np.float32]:
        return synthetic_frame(manifest.geometry)

    @property
    def settings(self) -> dict[str, Any]:
        return {"limits": self.limits, "geometry": self.geometry}

    @property
    def result_grid(self) -> Grid:
        return map_grid(self.geometry)

    @property
    def has_uncertainty(self) -> bool:
        return uncertainty.OUTPUT in self.manifest.self_test

    def open_frames(self, path: Path, key: str | None = None, axes: str | None = None) -> AbstractContextManager[Stack]:
        if axes is not None:
            raise UsctError("--axes is for IQ. Waveforms are recognised by their shape, so leave it out.")
        return open_frames(path, self.geometry, key)

    def __call__(self, frame: ArrayLike) -> Result:
        began = time.perf_counter()
        frame, outputs, _ = self.within_range(self.prepared(frame))
        health = assess(outputs, self.geometry, self.limits)
        if health.verdict != "unusable" and (fault := self._check.fault(frame, outputs, health)):
            health = replace(health, verdict="unusable", reason=fault.reason, action=fault.action)
        if health.verdict == "unusable":
            raise FrameError(f"The frame is unusable: {health.reason}. Remedy: {health.action}.", health)
        if health.verdict == "degraded" and self._let_in_failed(health):
            outputs = self.outputs(self._silenced(frame, health))
        maps = outputs["sos"], outputs.get(uncertainty.OUTPUT)
        if not all(values is None or np.isfinite(values).all() for values in maps):
            raise FrameError("The model gave NaN for this frame. Acquire it again.", health)
        latency_ms = 1e3 * (time.perf_counter() - began)
        return Result(
            *maps, health, outputs["attention"], outputs["routing"], latency_ms, self.geometry, self.colour_range_m_s
        )

    def prepared(self, frame: ArrayLike) -> NDArray[Any]:
        frame, shapes = as_array(frame), frame_shapes(self.geometry)
        if frame.dtype.kind not in "fiu":
            raise FrameError(f"The frame holds {frame.dtype} values. Pass real RF samples, as floats or integers.")
        if frame.shape not in shapes:
            remedy = "Pass one frame at a time." if frame.shape[1:] in shapes else "Put the axes in that order."
            raise FrameError(
                f"The frame's shape is {frame.shape}, but this model takes {expected(self.geometry)}. {remedy}"
            )
        return by_path(frame, self.geometry)

    def is_stack(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        return shape[1:] in frame_shapes(self.geometry) and shape not in frame_shapes(self.geometry)

    def elements(self, health: Health) -> list[ElementRow]:
        return [
            ElementRow(f"{probe} {kind}", number * elements.state.shape[1], [STATES[n] for n in elements.state[number]])
            for number, probe in enumerate(self.geometry.probes)
            for kind, elements in (("transmitters", health.transmitters), ("receivers", health.receivers))
        ]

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
