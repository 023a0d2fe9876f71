"""One frame on its way from a source, through an engine, to whatever takes its result."""

import copy
import time
import uuid
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from usct_edge.runtime.engine import Condition, Measurable, Result
from usct_edge.runtime.errors import FrameError, UsctError
from usct_edge.runtime.formats import Format
from usct_edge.runtime.grid import Grid
from usct_edge.runtime.image import Image
from usct_edge.runtime.regions import Regions


class _Uncertainty(NamedTuple):
    """A result's uncertainty as a result of its own, which any format can write."""

    shown: Image
    health: Condition
    latency_ms: float

    @property
    def array(self) -> NDArray[Any]:
        return self.shown.values

    def image(self, grid: Grid | None = None) -> Image:
        return self.shown

    def unprocessed(self, frame: NDArray[Any], grid: Grid | None) -> None:
        return None


@dataclass(eq=False)
class Job:
    source: str  # a file's name, or what stands for one
    index: int | None  # within the source; None where a whole file could not be read
    frame: NDArray[Any] | None = None
    grid: Grid | None = None
    probe: str | None = None
    recording: str = ""  # the source, if that holds several frames of its own
    time_s: float | None = None  # when it was acquired, from any start
    live: bool = False  # whether a newer frame may take its place
    regions: Regions = field(default_factory=dict)  # to measure in its result
    arrived: float = field(default_factory=time.monotonic)

    # From the pipeline:
    run: uuid.UUID = field(init=False)
    number: int = field(init=False)
    model: str = field(init=False)
    status: Literal["waiting", "ok", "rejected", "dropped"] = "waiting"
    reason: str | None = None
    health: Condition | None = None
    result: Result = field(init=False)  # these two only where the status is ok
    weights: str = field(init=False)
    settled: Future[None] = field(default_factory=Future)

    @property
    def arrived_utc(self) -> datetime:
        return datetime.fromtimestamp(time.time() - time.monotonic() + self.arrived, timezone.utc)

    @property
    def image(self) -> Image:
        return self.result.image(self.grid)

    @property
    def images(self) -> list[Image]:
        """With the unprocessed one first, if the model has one."""
        assert self.frame is not None
        return list(filter(None, (self.result.unprocessed(self.frame, self.grid), self.image)))

    @property
    def series(self) -> Hashable:
        """What the results of one cine, clip or DICOM series have in common."""
        return self.recording, self.probe, self.grid, self.result.array.shape

    @property
    def outcome(self) -> str:
        """ok, degraded, rejected or dropped."""
        return self.result.health.verdict if self.status == "ok" else self.status

    def measurements(self) -> dict[str, Any]:
        """Return each region's measurement, by its name."""
        result = self.result
        return {name: result.region(mask) for name, mask in self.regions.items() if isinstance(result, Measurable)}

    def as_written_in(self, kind: Format) -> "Job":
        """Return the job whose result a format's writer is to be given."""
        if not kind.holds_uncertainty:
            return self
        shown = self.image.uncertainty
        assert shown is not None
        other = copy.copy(self)
        other.result = _Uncertainty(shown, self.result.health, self.result.latency_ms)
        return other

    def accept(self, result: Result, weights: str) -> None:
        self.status, self.result, self.weights, self.health = "ok", result, weights, result.health

    def reject(self, error: UsctError) -> "Job":
        self.status, self.reason, self.frame = "rejected", str(error), None
        self.health = error.health if isinstance(error, FrameError) else None
        return self

    def drop(self, reason: str) -> "Job":
        self.status, self.reason, self.frame = "dropped", reason, None
        return self

    def line(self) -> dict[str, Any]:
        """What frames.jsonl says of it, apart from its files."""
        line = {"frame": self.number, "source": self.source, "index": self.index, "status": self.status}
        line |= {"model": self.model, "probe": self.probe}
        if self.status == "ok":
            details = {"weights": self.weights, "latency_ms": round(self.result.latency_ms, 2)}
            if self.regions:
                details["regions"] = {name: found._asdict() for name, found in self.measurements().items()}
        else:
            details = {"reason": self.reason}
        if self.live:
            details["arrived"] = self.arrived_utc.isoformat(timespec="milliseconds")
        return line | details | {"health": self.health and self.health.as_json()}
