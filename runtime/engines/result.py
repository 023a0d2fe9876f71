"""The interfaces that every model's result provides to writers and viewers."""

from typing import Any, Protocol, runtime_checkable

from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.core.image import Image


class Condition(Protocol):
    """The probe's health, as measured in one frame."""

    @property
    def verdict(self) -> str:
        """One of ok, degraded and unusable."""

    def as_json(self) -> dict[str, Any]:
        """Return what `frames.jsonl` holds under `health`."""


class Result(Protocol):
    """A model's result for one frame."""

    @property
    def health(self) -> Condition:
        """The state of the probe in this frame."""

    @property
    def latency_ms(self) -> float:
        """The time that the engine took for this frame."""

    @property
    def array(self) -> NDArray[Any]:
        """The result itself, as its .npy file holds it."""

    def image(self, grid: Grid | None = None) -> Image:
        """Return the result as an image to show. `grid` is the frame's, if it has one."""

    def unprocessed(self, samples: NDArray[Any], grid: Grid | None) -> Image | None:
        """Return the frame's own image on the result's scale, or None if the frame is not an image."""


@runtime_checkable
class Measurable(Protocol):
    """A result in which regions can be measured."""

    def region(self, mask: ArrayLike) -> Any:
        """Return a named tuple of the result's measurements within a (rows, columns) mask."""
