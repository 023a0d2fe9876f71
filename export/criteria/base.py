"""What export needs to know about a model: its graph's input, its test frames, and what two engines must agree on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.manifest import Budget
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.engines.selftest import Finding, Outputs

Frame = NDArray[Any]  # in the layout that a back end takes
WEAK, STRONG = np.float32(1e-6), np.float32(1e5)  # the scales of the very weak and very strong test frames


class Shapes(NamedTuple):
    """The minimum, optimum and maximum input shapes of a TensorRT optimisation profile."""

    smallest: tuple[int, ...]
    usual: tuple[int, ...]
    largest: tuple[int, ...]


class Criteria(ABC):
    """The base class for one kind of model's export settings and equivalence criteria."""

    budget: ClassVar[Budget]  # the default error budget for FP16 and INT8

    def __init__(self, manifest: Any) -> None:
        self.manifest = manifest
        self.image: str = manifest.image_name
        self.unit: str = manifest.outputs[self.image].unit

    @property
    def free_axes(self) -> dict[int, str]:
        """The names of the input's dynamic axes, by axis number."""
        return {}

    def as_input(self, frame: Frame) -> Frame:
        """Return the frame in the shape that the graph's input declares."""
        return frame

    def plan_shapes(self, largest: tuple[int, ...] | None) -> Shapes | None:
        """Return a plan's optimisation profile for frames up to `largest`, or None if the input's shape is fixed."""
        if largest is not None:
            raise UsctError("This model's frames have one shape, so leave out --largest.")
        return None

    def stage_cut(self, graph: onnx.GraphProto) -> str | None:
        """Return the name of a four-axis tensor that follows the adaptable convolutions, if there is one."""
        return None

    def comparable(self, other: Backend) -> Backend:
        """Return another form of the model as a back end that takes this form's frames, if it can be made one."""
        return other

    def trials(self) -> Iterator[tuple[str, Frame]]:
        """Yield the built-in test frames with their names.

        They vary the traced frame's values, so that a value that tracing stored as a constant shows as an error.
        """
        rng = np.random.default_rng(0)
        clean, other, third = self._synthetic(rng)
        yield "clean", clean
        yield "faulty", self.damaged(other, rng)
        yield "very weak", other * WEAK
        yield "very strong", third * STRONG

    def findings(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]:
        """Return the differences between two engines' outputs for one frame. `budget` is None for FP32."""
        found = list(selftest.findings(expected, got, self.manifest.outputs, budget))
        return (
            found + self._model_findings(expected, got, budget) if all(np.isfinite(f.value) for f in found) else found
        )

    @abstractmethod
    def damaged(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """Return a copy of the frame with simulated probe faults."""

    @abstractmethod
    def _synthetic(self, rng: np.random.Generator) -> tuple[Frame, Frame, Frame]:
        """Return three different synthetic frames, from which `trials` makes its cases."""

    def _model_findings(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]:
        """Return the findings that are specific to this kind of model."""
        return []
