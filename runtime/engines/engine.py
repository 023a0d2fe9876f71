"""The model-independent part of an engine, which turns one frame into one result."""

import threading
import weakref
from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.core.errors import FrameError, SelfTestError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.outputs import POWER
from usct_edge.runtime.engines import selftest

SAFE_POWER = 1e-22, 1e24  # Outside this range, the squares in a graph underflow or overflow in FP32.
SILENCE_SAMPLES = 251

AnyEngine = TypeVar("AnyEngine", bound="Engine")


class Engine(ABC):
    """A callable that turns one frame into one result. It keeps no state between frames, and is thread-safe.

    Calls from several threads run on the back end one at a time.
    """

    sample_axes: ClassVar[str]  # the names of a frame's axes as the back end takes it, for messages
    setting_names: ClassVar[tuple[str, ...]] = ()  # the keywords of its constructor, which it keeps as attributes

    def __init__(self, backend: Backend) -> None:
        """Take ownership of the back end, and run the self-test."""
        self.backend = backend
        self.manifest = backend.manifest
        self._release = weakref.finalize(self, backend.close)
        self._lock = threading.Lock()
        try:
            self.self_test()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def __call__(self, frame: ArrayLike) -> Any:
        """Return the model's `Result`. Raises FrameError if the frame cannot give a trustworthy result."""

    @abstractmethod
    def prepared(self, frame: ArrayLike) -> NDArray[Any]:
        """Return a user's frame in the layout of `sample_axes`. Raises FrameError if its shape or type is wrong."""

    @staticmethod
    @abstractmethod
    def test_frame(manifest: Any) -> NDArray[np.float32]:
        """Return the self-test's frame. Stored answers depend on it, so changing it needs a new format version."""

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that this engine was made with, by name."""
        return {name: getattr(self, name) for name in self.setting_names}

    def with_backend(self: AnyEngine, backend: Backend) -> AnyEngine:
        """Return a new engine with the same settings on another back end, such as one with other weights."""
        return type(self)(backend, **self.settings)

    def self_test(self) -> None:
        """Raise SelfTestError unless the back end reproduces the answer that PyTorch gave at export."""
        for finding in selftest.against_record(self.manifest, self.outputs(self.test_frame(self.manifest))):
            if not finding.holds:
                raise SelfTestError(self.backend.name, str(finding))

    def outputs(self, frame: NDArray[Any]) -> selftest.Outputs:
        """Return the graph's own outputs, by name, for a `prepared` frame. Nothing is checked."""
        with self._lock:
            if not self._release.alive:
                raise UsctError("This engine is closed. Load it again.")
            return self.backend.run(frame)

    def within_range(self, frame: NDArray[Any]) -> tuple[NDArray[Any], selftest.Outputs, float]:
        """Run a `prepared` frame of any gain, and return the frame as it was run, its outputs and its scale divisor.

        The graph measures the frame's power, so the samples are scanned only if that is out of range or not finite.
        """
        if not frame.flat[:: 1 + frame.size // SILENCE_SAMPLES].any():  # This refuses zeros before the graph runs.
            normalised(frame, self.sample_axes)
        outputs = self.outputs(frame)
        if SAFE_POWER[0] < outputs[POWER].item() < SAFE_POWER[1]:
            return frame, outputs, 1.0
        frame, scale = normalised(frame, self.sample_axes)
        return frame, self.outputs(frame), scale

    def close(self) -> None:
        """Free the back end. Results that were returned stay valid."""
        with self._lock:
            self._release()

    def __enter__(self: AnyEngine) -> AnyEngine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def normalised(frame: NDArray[Any], axes: str) -> tuple[NDArray[Any], float]:
    """Return a real frame scaled to a peak of 1, and its original peak. `axes` names its axes, for messages."""
    if not (finite := np.isfinite(frame)).all():
        first = tuple(map(int, np.unravel_index(finite.argmin(), frame.shape)))
        raise FrameError(
            Code.NOT_FINITE,
            f"The frame has NaN or infinite samples ({finite.size - finite.sum()}, the first at {axes} {first}).",
            "Acquire it again, or set what holds no signal to 0.",
        )
    if not frame.any():
        raise FrameError(Code.SILENT, "The frame is all zeros.", "Check that the probes are connected and firing.")
    frame = frame.astype(np.result_type(frame, np.float32))
    peak = abs(frame).max()
    return frame / peak, float(peak)


def as_array(frame: ArrayLike) -> NDArray[Any]:
    """Return the frame as a NumPy array, with no copy if it is one. Raises FrameError if the conversion fails."""
    try:
        return np.asarray(frame)
    except (ValueError, TypeError) as error:
        raise FrameError(Code.WRONG_TYPE, f"The frame is not an array ({error}).", "Pass a NumPy array.") from error
