"""The interface between `eval` and a model's scorer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from usct_edge.runtime.commands.channel_options import ChannelArguments


class Request(NamedTuple):
    """The options of `eval`, by their names on the command line."""

    model: Path
    data: Path
    frames: int | None
    output: Path | None
    regions: Path | None
    disc: tuple[str, ...]
    seed: int
    device: str
    overwrite: bool
    # Each of the remaining fields applies to one kind of model only.
    split: Path | None
    scenarios: str
    fit_geometry: bool
    colour_range: tuple[float, float] | None
    frame: int | None
    dynamic_range: float | None
    pixel_mm: str | None
    key: str | None
    axes: str | None
    channels: ChannelArguments


SHARED_OPTIONS = Request._fields[: Request._fields.index("split")]


class Scorer(NamedTuple):
    """A model's scoring function, and the options of `eval` that are specific to it.

    `score` takes an engine, the request and the report's facts. It adds its scores to the facts, and returns them as
    text.
    """

    score: Callable[[Any, Request, dict[str, Any]], str]
    own_options: tuple[str, ...]  # the fields of a Request that it reads, beyond the SHARED_OPTIONS
