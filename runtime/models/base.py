"""What shared code needs to know of a model, apart from how its engine turns a frame into a result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.core.manifest import Manifest
from usct_edge.runtime.core.outputs import Role
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.readers.frames import Frames
from usct_edge.runtime.writers.formats import SHARED, Format

AnyEngine = TypeVar("AnyEngine", bound=Engine)
Cine = Callable[[Any], Any]  # It takes each result of one sequence in turn, and returns the result to deliver.


class ElementRow(NamedTuple):
    """One row of a probe's elements, as the console draws it."""

    name: str
    first: int  # the number of its first element
    states: list[str]


class Model(ABC, Generic[AnyEngine]):
    """One kind of model around one engine: how its frames are read, how its results are shown, and what it takes."""

    manifest_type: ClassVar[type[Manifest]]
    engine_type: ClassVar[type[Engine]]
    own_formats: ClassVar[Mapping[str, Format]] = {}
    frames_are_images: ClassVar[bool] = False  # They lie on a grid, which their results share.

    def __init__(self, engine: AnyEngine) -> None:
        self.engine = engine

    @abstractmethod
    def open_frames(
        self, path: Path, key: str | None = None, axes: str | None = None
    ) -> AbstractContextManager[Frames]:
        """Open a file's frames. `key` names the array and `axes` their order, where the file leaves them in doubt."""

    @abstractmethod
    def is_stack(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        """Say whether such an array has one more leading axis than a frame, and so holds many."""

    def typical_frame(self) -> NDArray[Any]:
        """Return a synthetic frame of the size that the model was made for."""
        return self.engine.test_frame(self.engine.manifest)

    @classmethod
    def formats(cls) -> dict[str, Format]:
        """Return every format that this kind of model can write, by name."""
        return {**SHARED, **cls.own_formats}

    def require_formats(self, formats: Mapping[str, Format]) -> None:
        """Raise FrameError if one of the formats holds something that this engine does not give."""
        manifest = self.engine.manifest
        given = {output.role for name, output in manifest.outputs.items() if name in manifest.self_test}
        for name, kind in formats.items():
            if kind.holds_uncertainty and Role.UNCERTAINTY not in given:
                raise FrameError(
                    Code.BAD_REQUEST,
                    f"This model gives no uncertainty, so there is nothing to write as {name}.",
                    "To give it one, train its checkpoint further with --continue-from.",
                )

    @property
    def run_settings(self) -> dict[str, Any]:
        """Everything but the weights that shapes the results, for `run.json`."""
        return self.engine.settings

    @property
    def result_grid(self) -> Grid | None:
        """The grid that all results share, if there is one. Regions can then be measured in them."""
        return None

    def element_rows(self, health: Any) -> list[ElementRow]:
        """Return the state of each of the probe's elements, from one frame's health."""
        return []

    def new_cine(self) -> Cine:
        """Return the state for one sequence of frames from one probe. By default, frames do not affect each other."""
        return lambda result: result

    @property
    def fitted_for(self) -> str | None:
        """The only probe that this engine may serve, if there is one."""
        return None

    @property
    def why_no_updates(self) -> str | None:
        """The reason why this engine can take no test-time updates, or None if it can."""
        return None if self.engine.manifest.adaptable else "This kind of model takes no updates."

    def harm_of_update(self, updated: AnyEngine, recent: Served) -> str | None:
        """Try an engine with new weights on a recent frame. Return why it must not serve, or None if it may."""
        return None
