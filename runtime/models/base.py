"""The interface through which shared code uses a model, apart from the engine that turns frames into results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.options import NO_OPTIONS, ChannelOptions
from usct_edge.runtime.core.errors import FrameError, UsctError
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
    """A wrapper around one engine that knows its model's input files, result formats, cine state and update checks."""

    manifest_type: ClassVar[type[Manifest]]
    engine_type: ClassVar[type[Engine]]
    own_formats: ClassVar[Mapping[str, Format]] = {}
    frames_are_images: ClassVar[bool] = False  # whether a frame and its result lie on the same pixel grid
    takes_channels: ClassVar[bool] = False  # whether its frames may be channel data, which it beamforms

    def __init__(self, engine: AnyEngine, channel_options: ChannelOptions = NO_OPTIONS) -> None:
        if channel_options != NO_OPTIONS and not self.takes_channels:
            raise UsctError("This model has no beamformer. Leave out the options for channel data.")
        self.engine = engine
        self.channel_options = channel_options

    @abstractmethod
    def open_frames(
        self, path: Path, key: str | None = None, axes: str | None = None
    ) -> AbstractContextManager[Frames]:
        """Open a file's frames. If the file is ambiguous, `key` names the array and `axes` gives its axis order."""

    @abstractmethod
    def is_stack(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        """Return whether an array of this shape and type is a stack of frames, with one extra leading axis."""

    def typical_frame(self) -> NDArray[Any]:
        """Return a synthetic frame of the size that the model was made for."""
        return self.engine.test_frame(self.engine.manifest)

    @classmethod
    def formats(cls) -> dict[str, Format]:
        """Return every format that this kind of model can write, by name."""
        return {**SHARED, **cls.own_formats}

    def require_formats(self, formats: Mapping[str, Format]) -> None:
        """Raise FrameError if a format needs the uncertainty and this engine does not output it."""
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
        """Everything that affects the results, apart from the weights. It is written to `run.json`."""
        return self.engine.settings

    @property
    def result_grid(self) -> Grid | None:
        """The grid that all results share, if there is one. Regions can then be measured in them."""
        return None

    def element_rows(self, health: Any) -> list[ElementRow]:
        """Return the state of each of the probe's elements, from one frame's health."""
        return []

    def summarise_log(self, lines: Iterable[dict[str, Any]], earlier: Any) -> Any:
        """Return plain data that a report needs of log lines that are to be deleted, added to the `earlier` summary."""
        return None

    def new_cine(self) -> Cine:
        """Return the state for one sequence of frames from one probe. By default, frames do not affect each other."""
        return lambda result: result

    @property
    def fitted_for(self) -> str | None:
        """The only probe that this engine may serve, if there is one."""
        return None

    @property
    def is_fitted(self) -> bool:
        """Whether the engine's adaptable weights were fitted to frames, and so are not the network's starting ones."""
        return False

    @property
    def why_no_updates(self) -> str | None:
        """The reason why this engine can take no test-time updates, or None if it can."""
        return None if self.engine.manifest.adaptable else "This kind of model takes no updates."

    def trainer_frame(self, served: Served) -> NDArray[Any]:
        """Return a served frame as the network saw it, for a trainer to learn from."""
        return served.frame.samples

    def trainer_test_frame(self) -> NDArray[np.float32]:
        """Return the self-test's frame as the network sees it. An update holds the trainer's answer to it."""
        return self.engine.test_frame(self.engine.manifest)

    def harm_of_update(self, updated: AnyEngine, recent: Served) -> str | None:
        """Try an engine with new weights on a recent frame. Return why it must not serve, or None if it may."""
        return None
