"""One engine over every back end: it checks a frame, runs the model, and judges whether to trust the map."""

import threading
import time
import weakref
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime import consistency, selftest
from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.bundled import NAMES, model_path
from usct_edge.runtime.errors import FrameError, UsctError
from usct_edge.runtime.frames import by_path, expected, frame_shapes
from usct_edge.runtime.health import Health, assess
from usct_edge.runtime.limits import DEAD_DB, NOISY_DB, Limits

__all__ = ["Engine", "Health", "Limits", "Result", "load"]

DEVICES = "auto", "cpu", "cuda"
SAFE_POWER = 1e-22, 1e24  # Beyond these, the graph's squares leave single precision.


@dataclass(frozen=True)
class Result:
    sos: NDArray[np.float32]  # (rows, columns), m/s
    health: Health
    attention: NDArray[np.float32]  # (path, source): each path's weights sum to 1
    routing: NDArray[np.float32]  # (path, region, coarse row, coarse column): each cell's weights sum to 1
    latency_ms: float


class Engine:
    """Call it with one frame. Calls from several threads take turns."""

    def __init__(self, backend: Backend, limits: Limits | None = None) -> None:
        self.backend, self.manifest, self.limits = backend, backend.manifest, limits or Limits()
        self.geometry = self.manifest.geometry
        self._release = weakref.finalize(self, backend.close)
        self._lock = threading.Lock()
        self._check = consistency.FrameCheck(self.geometry)
        if failures := selftest.failures(
            self.manifest.self_test, self.outputs(selftest.synthetic_frame(self.geometry))
        ):
            self.close()
            raise UsctError(
                f"The model failed its self-test on {backend.name}: {failures[0]}. The file is damaged, or this back "
                "end computes it wrongly. Export it again, or try the ONNX file with --device cpu."
            )

    def __call__(self, frame: ArrayLike) -> Result:
        """Raises FrameError, with the reason, for a frame that cannot give a trustworthy map."""
        began = time.perf_counter()
        frame = self._checked(frame)
        outputs = self.outputs(frame)
        if not SAFE_POWER[0] < outputs["power"].item() < SAFE_POWER[1]:
            frame = _rescaled(frame)
            outputs = self.outputs(frame)
        health = assess(outputs, self.geometry, self.limits)
        if health.verdict != "unusable" and (fault := self._check.fault(frame, outputs, health)):
            health = replace(health, verdict="unusable", reason=fault.reason, action=fault.action)
        if health.verdict == "unusable":
            raise FrameError(f"The frame is unusable: {health.reason}. Remedy: {health.action}.", health)
        if health.verdict == "degraded" and self._let_in_failed(health):
            outputs = self.outputs(self._silenced(frame, health))
        if not np.isfinite(outputs["sos"]).all():
            raise FrameError("The model gave NaN for this frame. Acquire it again.", health)
        return Result(
            outputs["sos"], health, outputs["attention"], outputs["routing"], 1e3 * (time.perf_counter() - began)
        )

    def outputs(self, frame: NDArray[Any]) -> selftest.Outputs:
        """The graph's own outputs for a (path, source, time, receiver) frame, with no check or judgement."""
        with self._lock:
            if not self._release.alive:
                raise UsctError("This engine is closed. Load it again.")
            return self.backend.run(frame)

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, frame: ArrayLike) -> NDArray[Any]:
        try:
            frame = np.asarray(frame)
        except (ValueError, TypeError) as error:
            raise FrameError(f"The frame is not an array ({error}). Pass a NumPy array.") from error
        shapes = frame_shapes(self.geometry)
        if frame.dtype.kind not in "fiu":
            raise FrameError(f"The frame holds {frame.dtype} values. Pass real RF samples, as floats or integers.")
        if frame.shape not in shapes:
            remedy = "Pass one frame at a time." if frame.shape[1:] in shapes else "Put the axes in that order."
            raise FrameError(
                f"The frame's shape is {frame.shape}, but this model takes {expected(self.geometry)}. {remedy}"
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
        fires, listens = np.array(self.geometry.path_probes).T
        return frame * (health.transmitters.live[fires, :, None, None] & health.receivers.live[listens, None, None])


def _rescaled(frame: NDArray[Any]) -> NDArray[Any]:
    """The graph's power reading stands in for a scan of the samples; only a frame that upsets it is scanned."""
    if not (finite := np.isfinite(frame)).all():
        first = tuple(map(int, np.unravel_index(finite.argmin(), frame.shape)))
        raise FrameError(
            f"The frame has NaN or infinite samples ({finite.size - finite.sum()}, the first at path, source, time, "
            f"receiver {first}). Acquire it again, or set a dead channel to 0."
        )
    if not frame.any():
        raise FrameError("The frame is all zeros. Check that the probes are connected and firing.")
    frame = frame.astype(np.result_type(frame, np.float32))
    return frame / abs(frame).max()


def load(
    model: str | PathLike[str], device: str = "auto", *, limits: Limits | None = None, binding: str = "auto"
) -> Engine:
    """Open an .onnx file, a .plan file or a bundled model by name, and run its self-test.

    `device` is auto, cpu or cuda. `binding`, for plans, is auto, cuda-bindings or pycuda.
    """
    if device not in DEVICES:
        raise UsctError(f"There is no device named {device!r}. Choose one of: {', '.join(DEVICES)}.")
    if not isinstance(limits, Limits | None):
        raise UsctError(f"limits is a {type(limits).__name__}. Pass Limits, such as Limits(weak_db=-4).")
    path = model_path(model, ".onnx")
    if path.suffix.lower() == ".onnx":
        from usct_edge.runtime.backends.onnx import OnnxBackend

        return Engine(OnnxBackend(path, device), limits)
    if path.suffix.lower() == ".plan":
        from usct_edge.runtime.backends.tensorrt import TensorRtBackend, read_plan

        if device == "cpu":
            raise UsctError(f"{path} is a TensorRT plan, which cannot run on the CPU. Run the ONNX file instead.")
        return Engine(TensorRtBackend(*read_plan(path), str(path), binding), limits)
    raise UsctError(
        f"{path} is not an engine. Pass a .plan file, an .onnx file, or a bundled model's name ({', '.join(NAMES)}). "
        "A checkpoint becomes one with: usct-edge export onnx"
    )
