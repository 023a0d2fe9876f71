"""What export asks of a model: its graph's input, frames to compare engines on, and what must agree on them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.manifest import Budget
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.engines.selftest import Finding, Outputs

Frame = NDArray[Any]  # as a back end takes it
WEAK, STRONG = np.float32(1e-6), np.float32(1e5)


class Shapes(NamedTuple):
    smallest: tuple[int, ...]
    usual: tuple[int, ...]
    largest: tuple[int, ...]


class Criteria(ABC):
    budget: ClassVar[Budget]  # the default, for reduced precision

    def __init__(self, manifest: Any) -> None:
        self.manifest = manifest
        self.image: str = manifest.image_name
        self.unit: str = manifest.outputs[self.image].unit

    @property
    def free_axes(self) -> dict[int, str]:
        """The names of the input's axes that may have any size."""
        return {}

    def as_input(self, frame: Frame) -> Frame:
        """With the shape that the graph declares."""
        return frame

    def plan_shapes(self, largest: tuple[int, ...] | None) -> Shapes | None:
        """For a model with `free_axes`."""
        if largest is not None:
            raise UsctError("This model's frames have one shape, so leave out --largest.")
        return None

    def stage_cut(self, graph: onnx.GraphProto) -> str | None:
        """Return the name of a four-axis tensor that follows the adaptable convolutions, if there is one."""
        return None

    def trials(self) -> Iterator[tuple[str, Frame]]:
        """Built-in frames. They differ from the one traced in every value, so none of it can have been baked in."""
        rng = np.random.default_rng(0)
        clean, other, third = self._synthetic(rng)
        yield "clean", clean
        yield "faulty", self.damaged(other, rng)
        yield "very weak", other * WEAK
        yield "very strong", third * STRONG

    def findings(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]:
        found = list(selftest.findings(expected, got, self.manifest.outputs, budget))
        return found + self._particular(expected, got, budget) if all(np.isfinite(f.value) for f in found) else found

    @abstractmethod
    def damaged(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """A copy, as a failing probe would give it."""

    @abstractmethod
    def _synthetic(self, rng: np.random.Generator) -> tuple[Frame, Frame, Frame]: ...

    def _particular(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]:
        return []
