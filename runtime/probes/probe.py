"""One probe, and everything that the runtime keeps for it from one frame to the next."""

import time
from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import msgspec

from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.manifest import Tensor
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.engines.outcome import Served, Ticket
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.probes.acquisition import UNKNOWN, acquisition_of
from usct_edge.runtime.probes.store import Entry, Store
from usct_edge.runtime.probes.weights import ProbeWeights
from usct_edge.runtime.writers.clip import OpenClip

RECENT_FRAMES = 2
RECENT_APART_S = 0.25  # the shortest time between two frames that are kept for the trainer
RECENT_FOR_S = 600.0  # An older frame is no longer given to the trainer, and no update is judged on it.
LONGEST_NAME = 200


class WeightStatus(msgspec.Struct):
    """The state of one probe's weights at its latest acquisition, as reported to the console and the trainer."""

    probe: str | None
    active: str
    built_in: bool
    no_updates: str | None  # why updates are impossible for this engine or probe; None if they are possible
    held: bool  # whether a roll-back has put updates on hold
    fault: str | None  # why stored weights are not in service
    history: list[Entry]
    newest_frame: int | None  # the number of the latest frame that the trainer can fetch
    base_sha256: str | None = None
    adaptable: dict[str, Tensor] = {}
    acquisition: str = UNKNOWN  # the pixel spacing that the weights, the history and the recent frames belong to
    acquisition_since: int | None = None  # the number of the frame at which the probe changed to that acquisition


def checked_name(probe: str | None) -> str | None:
    """Return a probe's name without surrounding spaces, or None if it is blank. Raises FrameError if it is invalid."""
    if probe and not (probe.strip().isprintable() and len(probe) <= LONGEST_NAME):
        raise FrameError(
            Code.BAD_REQUEST, f"A probe's name has at most {LONGEST_NAME} characters, all printable.", "Rename it."
        )
    return (probe or "").strip() or None


class Probe:
    """The state of one probe: its weights and update hold, recent frames, cine state and open clips.

    Only the engine's thread calls `serve`, and only the writer's thread touches `clips`.
    """

    def __init__(self, name: str | None, model: Model[Any], store: Store | None) -> None:
        self.name = name
        self.model = model
        self.weights = ProbeWeights(name, model, store)
        self.clips: dict[str, OpenClip] = {}  # by the name of their format
        self.is_retired = False  # True once the probe is evicted from memory; its clips must then be finished.
        self.acquisition_since: int | None = None  # the number of the frame at which the acquisition last changed
        self._recent: deque[Served] = deque(maxlen=RECENT_FRAMES)
        self._series: Hashable = None
        self._cine = model.new_cine()

    def serve(self, frame: Frame, ticket: Ticket) -> Served:
        """Run a frame with this probe's weights, and apply the cine state. Raises FrameError if it is rejected.

        `Roster.in_use` has loaded the weights for the frame's grid.
        """
        acquisition = acquisition_of(frame.grid)
        engine, weights = self.weights.chosen(acquisition).serving
        served = Served(frame, ticket, engine(frame.samples), weights)
        if frame.is_in_cine:
            if served.series != self._series:
                self._series = served.series
                self._cine = self.model.new_cine()
            served = replace(served, result=self._cine(served.result))
        if self.weights.why_no_updates is None:
            self._remember(served, acquisition)
        return served

    def recent(self) -> list[Served]:
        """Return the latest served frames that a trainer may learn from, the oldest first."""
        return [served for served in self._recent.copy() if time.monotonic() - served.frame.arrived <= RECENT_FOR_S]

    def status(self) -> WeightStatus:
        """Return the state of the probe's weights."""
        weights = self.weights
        since = self.acquisition_since
        acquisition = weights.acquisition
        serving, stored, fault, _ = weights.chosen(acquisition)
        recent = self.recent()
        return WeightStatus(
            probe=self.name,
            active=serving.weights,
            built_in=serving is weights.built_in,
            no_updates=weights.why_no_updates,
            held=stored.is_held,
            fault=fault,
            history=stored.history_at(acquisition),
            newest_frame=recent[-1].ticket.number if recent else None,
            base_sha256=weights.store.base if weights.store else None,
            adaptable=serving.engine.manifest.adaptable,
            acquisition=acquisition,
            acquisition_since=since,
        )

    def _remember(self, served: Served, acquisition: str) -> None:
        recent = self._recent
        if acquisition != self.weights.last_served:
            # In this order, no status names an acquisition while the recent frames are of another.
            recent.clear()
            self.weights.last_served = acquisition
            self.acquisition_since = served.ticket.number
        if recent and recent[-1].result.array.shape != served.result.array.shape:
            recent.clear()
        if not recent or served.frame.arrived - recent[-1].frame.arrived >= RECENT_APART_S:
            recent.append(served)
