"""The outcome of a frame: served, rejected or dropped."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Fault
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.core.image import Image
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.engines.result import Condition, Measurable, Result


class Ticket(NamedTuple):
    """The identity of a frame: its run, its sequence number and the model file."""

    run: uuid.UUID
    number: int
    model: str  # the SHA-256 of the engine's file


@dataclass(frozen=True, eq=False)
class Outcome(ABC):
    """The base class of a frame's outcome."""

    status: ClassVar[str]
    frame: Frame
    ticket: Ticket

    @property
    @abstractmethod
    def health(self) -> Condition | None:
        """The state of the probe, or None if the frame never reached the model."""

    @property
    def counted_as(self) -> str:
        """The category in which the frame is counted: ok, degraded, rejected or dropped."""
        return self.status

    def line(self) -> dict[str, Any]:
        """Return the frame's line of `frames.jsonl`, without the `files` field."""
        frame = self.frame
        line = {"frame": self.ticket.number, "source": frame.source, "index": frame.index, "status": self.status}
        line |= {"model": self.ticket.model, "probe": frame.probe, **self._details()}
        if frame.is_live:
            line["arrived"] = frame.arrived_utc.isoformat(timespec="milliseconds")
        return line | {"health": self.health and self.health.as_json()}

    @abstractmethod
    def _details(self) -> dict[str, Any]: ...


@dataclass(frozen=True, eq=False)
class Served(Outcome):
    """The outcome of a frame that has a result."""

    status = "ok"
    result: Result = field(repr=False)
    weights: str  # the SHA-256 of the update that served it, or else of the engine's file

    @property
    def health(self) -> Condition:
        return self.result.health

    @property
    def counted_as(self) -> str:
        return self.result.health.verdict

    @property
    def image(self) -> Image:
        """The result as an image for display."""
        return self.result.image(self.frame.grid)

    @property
    def images(self) -> list[Image]:
        """The input frame's image, if it has one, followed by the result's image."""
        return list(filter(None, (self.result.unprocessed(self.frame.samples, self.frame.grid), self.image)))

    @property
    def series(self) -> Hashable:
        """A key that is equal for all results of one cine, clip or DICOM series."""
        frame = self.frame
        return frame.recording, frame.probe, frame.examination, frame.grid, self.result.array.shape

    def measurements(self) -> dict[str, Any]:
        """Return the measurement of each of the frame's regions, by the region's name."""
        result = self.result
        if not self.frame.regions or not isinstance(result, Measurable):
            return {}
        return {name: result.region(mask) for name, mask in self.frame.regions.items()}

    def of_uncertainty(self) -> "Served":
        """Return this outcome with the uncertainty in place of the result, so that any format can write it."""
        shown = self.image.uncertainty
        assert shown is not None
        return replace(self, result=_ImageResult(shown, self.result.health, self.result.latency_ms))

    def _details(self) -> dict[str, Any]:
        details: dict[str, Any] = {"weights": self.weights, "latency_ms": round(self.result.latency_ms, 2)}
        if measured := self.measurements():
            details["regions"] = {name: found._asdict() for name, found in measured.items()}
        return details


@dataclass(frozen=True, eq=False)
class Unserved(Outcome):
    """The outcome of a frame that has a fault instead of a result."""

    fault: Fault
    condition: Condition | None = None

    @property
    def health(self) -> Condition | None:
        return self.condition

    def _details(self) -> dict[str, Any]:
        return {"fault": self.fault.code.value, "reason": self.fault.reason, "remedy": self.fault.remedy or None}


class Rejected(Unserved):
    """The frame could not give a trustworthy result."""

    status = "rejected"


class Dropped(Unserved):
    """The frame was never checked, because there was no time or no room for it, or the run had stopped."""

    status = "dropped"


def unserved(frame: Frame, ticket: Ticket, fault: Fault, health: Condition | None = None) -> Unserved:
    """Return the Rejected or Dropped outcome for a fault. The outcome does not keep the frame's samples."""
    return (Dropped if fault.is_drop else Rejected)(frame.without_samples(), ticket, fault, health)


class _ImageResult(NamedTuple):
    shown: Image
    health: Condition
    latency_ms: float

    @property
    def array(self) -> NDArray[Any]:
        return self.shown.values

    def image(self, grid: Grid | None = None) -> Image:
        return self.shown

    def unprocessed(self, samples: NDArray[Any], grid: Grid | None) -> None:
        return None
