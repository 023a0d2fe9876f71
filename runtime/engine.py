"""What the engines of all models share: the self-test, one frame at a time, and frames of any overall gain."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime import selftest
from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.errors import FrameError, SelfTestError, UsctError
from usct_edge.runtime.formats import SHARED, Format
from usct_edge.runtime.frames import Frames
from usct_edge.runtime.grid import Grid
from usct_edge.runtime.image import Image

SAFE_POWER = 1e-22, 1e24  # Beyond these, a graph's squares leave single precision.

AnyEngine = TypeVar("AnyEngine", bound="Engine")


class Condition(Protocol):
    """What a frame shows of the probe."""

    @property
    def verdict(self) -> str: ...

    def as_json(self) -> dict[str, Any]: ...


class Result(Protocol):
    @property
    def health(self) -> Condition: ...

    @property
    def latency_ms(self) -> float: ...

    @property
    def array(self) -> NDArray[Any]:
        """The result itself, as its .npy file holds it."""

    def image(self, grid: Grid | None = None) -> Image:
        """`grid` is that of the frame."""

    def unprocessed(self, frame: NDArray[Any], grid: Grid | None) -> Image | None:
        """What its frame looks like with no model, on the same scale, if that looks like anything."""


@runtime_checkable
class Measurable(Protocol):
    """The result of an engine that has a `result_grid`."""

    def region(self, mask: ArrayLike) -> Any:
        """Return a named tuple of what the result reads within a mask."""


class ElementRow(NamedTuple):
    name: str
    first: int  # element's number
    states: list[str]


class Engine(ABC):
    """Call it with one frame. Calls from several threads take turns."""

    own_formats: ClassVar[Mapping[str, Format]] = {}
    sample_axes: ClassVar[str]  # of a frame as the back end takes it
    frames_are_images = False  # on a grid, which their results share

    def __init__(self, backend: Backend) -> None:
        self.backend, self.manifest = backend, backend.manifest
        self._release = weakref.finalize(self, backend.close)
        self._lock = threading.Lock()
        try:
            self.self_test()
        except BaseException:
            self.close()
            raise

    def self_test(self) -> None:
        answer = self.outputs(self.test_frame(self.manifest))
        for finding in selftest.against_record(self.manifest.self_test, answer, self.manifest.budget):
            if not finding.holds:
                raise SelfTestError(self.backend.name, str(finding))

    @classmethod
    def formats(cls) -> dict[str, Format]:
        return {**SHARED, **cls.own_formats}

    @staticmethod
    @abstractmethod
    def test_frame(manifest: Any) -> NDArray[np.float32]:
        """The self-test's frame. Stored answers belong to exactly this one, so a change needs a new format version."""

    @property
    def settings(self) -> dict[str, Any]:
        """What shapes the results, apart from the model."""
        return {}

    @property
    def result_grid(self) -> Grid | None:
        """The grid that all its results share, if there is one. Regions can then be measured in them."""
        return None

    @property
    def has_uncertainty(self) -> bool:
        return False

    def require_formats(self, formats: Mapping[str, Format]) -> None:
        """Raise FrameError if this model lacks what one of the formats holds."""
        for name, kind in formats.items():
            if kind.holds_uncertainty and not self.has_uncertainty:
                raise FrameError(
                    f"This model gives no uncertainty, so there is nothing to write as {name}. To give it one, run: "
                    "usct-edge train mux --continue-from"
                )

    @abstractmethod
    def open_frames(
        self, path: Path, key: str | None = None, axes: str | None = None
    ) -> AbstractContextManager[Frames]:
        """`key` names the array and `axes` their order, where the file leaves them open."""

    @abstractmethod
    def __call__(self, frame: ArrayLike) -> Any:
        """The model's `Result`. Raises FrameError, with the reason, for a frame that cannot give a trustworthy one."""

    @abstractmethod
    def prepared(self, frame: ArrayLike) -> NDArray[Any]:
        """A user's frame with the `sample_axes`. Raises FrameError if its shape or type will not do."""

    @abstractmethod
    def is_stack(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        """Whether such an array has one more leading axis than a frame."""

    def elements(self, health: Any) -> list[ElementRow]:
        """The state of each of the probe's elements."""
        return []

    def in_series(self, result: Any, memory: list[Any]) -> Any:
        """The result as one of a cine. `memory` is a list that starts empty, and is passed with each of its frames."""
        return result

    def typical_frame(self) -> NDArray[Any]:
        """A synthetic frame of the size that the model was made for."""
        return self.test_frame(self.manifest)

    def outputs(self, frame: NDArray[Any]) -> selftest.Outputs:
        """The graph's own outputs for a frame with the `sample_axes`, with no check or judgement."""
        with self._lock:
            if not self._release.alive:
                raise UsctError("This engine is closed. Load it again.")
            return self.backend.run(frame)

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self: AnyEngine) -> AnyEngine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def within_range(self, frame: NDArray[Any]) -> tuple[NDArray[Any], selftest.Outputs, float]:
        """The frame as it was run, its outputs, and what it had to be divided by.

        The graph's power reading stands in for a scan of the samples; only a frame that upsets it is scanned.
        """
        outputs = self.outputs(frame)
        if SAFE_POWER[0] < outputs["power"].item() < SAFE_POWER[1]:
            return frame, outputs, 1.0
        frame, scale = normalised(frame, self.sample_axes)
        return frame, self.outputs(frame), scale


def normalised(frame: NDArray[Any], axes: str) -> tuple[NDArray[Any], float]:
    """A real frame with its peak at 1, and the peak that it had."""
    if not (finite := np.isfinite(frame)).all():
        first = tuple(map(int, np.unravel_index(finite.argmin(), frame.shape)))
        raise FrameError(
            f"The frame has NaN or infinite samples ({finite.size - finite.sum()}, the first at {axes} {first}). "
            "Acquire it again, or set what holds no signal to 0."
        )
    if not frame.any():
        raise FrameError("The frame is all zeros. Check that the probes are connected and firing.")
    frame = frame.astype(np.result_type(frame, np.float32))
    peak = abs(frame).max()
    return frame / peak, float(peak)


def as_array(frame: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(frame)
    except (ValueError, TypeError) as error:
        raise FrameError(f"The frame is not an array ({error}). Pass a NumPy array.") from error
