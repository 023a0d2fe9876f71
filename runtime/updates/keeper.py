"""Which weights serve each probe.

Each set of weights has an engine of its own that never changes, so a swap is one assignment, and a frame is served by
whichever engine it was given: it cannot see two sets, and never waits for a trainer.
"""

import logging
import threading
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from usct_edge.runtime.a2a.engine import A2AEngine
from usct_edge.runtime.engine import Engine
from usct_edge.runtime.errors import FrameError, UsctError
from usct_edge.runtime.job import Job
from usct_edge.runtime.manifest import Tensor
from usct_edge.runtime.updates import checks
from usct_edge.runtime.updates.store import Entry, Store, StoreError
from usct_edge.runtime.updates.update import UpdateError, unsealed

MOST_PROBES = 4  # whose engines and recent frames stay in memory
RECENT_FRAMES, RECENT_APART_S = 2, 0.25
LONGEST_NAME = 200

log = logging.getLogger(__name__)


class Serving(NamedTuple):
    engine: Engine
    weights: str  # an update's hash, or the model file's


class Account(msgspec.Struct):
    """Of one probe's weights, for the console and the trainer."""

    probe: str | None
    active: str
    built_in: bool
    no_updates: str | None  # why this engine, or a frame that names no probe, can take none
    held: bool  # since a roll-back
    fault: str | None  # why stored weights are not in service
    history: list[Entry]
    newest_frame: int | None  # of those that the trainer can have
    base_sha256: str | None = None
    adaptable: dict[str, Tensor] = {}


@dataclass
class _Probe:
    serving: Serving
    held: bool = False
    fault: str | None = None
    history: list[Entry] = field(default_factory=list)
    recent: deque[Job] = field(default_factory=lambda: deque(maxlen=RECENT_FRAMES))


def checked_name(probe: str | None) -> str | None:
    """Without the spaces round it, and None if nothing is left."""
    if probe and not (probe.strip().isprintable() and len(probe) <= LONGEST_NAME):
        raise FrameError(f"A probe's name has at most {LONGEST_NAME} characters, all printable. Rename it.")
    return (probe or "").strip() or None


class Keeper:
    """With no `store`, it serves the engine's own weights. `probe` is the one that the latest frame came from."""

    def __init__(self, engine: Engine, probe: str | None = None, store: Path | None = None) -> None:
        self.engine, self.built_in = engine, Serving(engine, engine.backend.digest)
        self.fitted_for: str | None = engine.settings.get("fitted_for")
        self.store = None
        if store is not None and isinstance(engine, A2AEngine) and engine.manifest.adaptable:
            self.store = Store(store, str(engine.manifest.base_sha256))
            engine.backend.updated(engine.manifest).close()  # The first time is slow, and no frame is waiting yet.
        self._probes: dict[str | None, _Probe] = {}
        self._changing = threading.RLock()
        self.serving(probe)

    def serving(self, probe: str | None) -> Serving:
        if probe is not None and self.fitted_for not in (None, probe):
            raise FrameError(
                f"The engine was fitted for the probe {self.fitted_for!r}, not {probe!r}. Fit one with usct-edge "
                "train a2a, or serve several probes with --engine a2a and usct-edge adapt."
            )
        state, self.probe = self._state(probe), probe
        return state.serving

    def remember(self, job: Job) -> None:
        """A served frame, which the trainer may ask for."""
        if self.store is None or job.probe is None:
            return
        recent = self._state(job.probe).recent
        if recent and recent[-1].result.array.shape != job.result.array.shape:
            recent.clear()
        if not recent or job.arrived - recent[-1].arrived >= RECENT_APART_S:
            recent.append(job)

    def recent(self, probe: str | None) -> list[Job]:
        return list(state.recent.copy()) if (state := self._probes.get(probe)) else []

    def account(self, probe: str | None) -> Account:
        state, recent = self._state(probe), self.recent(probe)
        serving = state.serving
        return Account(
            probe,
            serving.weights,
            serving is self.built_in,
            self._no_updates(probe),
            state.held,
            state.fault,
            state.history,
            recent[-1].number if recent else None,
            self.store.base if self.store else None,
            serving.engine.manifest.adaptable,
        )

    def require_stored(self, probe: str | None) -> None:
        """For a recording, which unlike live imaging can wait for the weights that were asked for."""
        if self.store is None or probe is None:
            raise UsctError(f"--store is of no use here. {self._no_updates(probe)}")
        if (state := self._state(probe)).fault or not state.history:
            raise UsctError(
                state.fault or f"{self.store.path} has no weights for the probe {probe!r}. Check both names."
            )

    def offer(self, content: bytes) -> str:
        """Put an update in service, once it is checked and stored. Returns its probe, or raises UpdateError."""
        weights, update = unsealed(content)
        with self._changing:
            store, recent = self._store_for(update.probe), self.recent(update.probe)
            if not recent:
                raise UpdateError(f"The update is for the probe {update.probe!r}, which is not in use here.")
            state = self._state(update.probe)
            if state.held:
                raise UpdateError("Updates are held since a roll-back. To take them again: usct-edge rollback --resume")
            if update.parent != state.serving.weights:
                raise UpdateError("The update was judged against weights that are no longer active. Fit it again.")
            assert isinstance(self.engine, A2AEngine) and recent[-1].frame is not None
            engine = checks.engine_with(update, self.engine)
            checks.require_like_picture(engine, recent[-1].frame, recent[-1].result.array)
            store.add(weights, update, content)
            state.serving, state.fault, state.history = Serving(engine, weights), None, store.history(update.probe)
        return update.probe

    def roll_back(self, probe: str | None) -> None:
        """To the weights before. Updates are then held, or the trainer would undo this within seconds."""
        with self._changing:
            store, state = self._store_for(probe), self._state(probe)
            if probe is None or (leaving := state.serving) is self.built_in:
                raise UpdateError(f"The probe {probe!r} is on the engine's own weights, and there are none before.")
            for entry in state.history:
                entry.rolled_back |= entry.weights == leaving.weights
            state.held = True
            self._restore(probe, state, store)
            try:  # last, so that a full disk cannot keep bad weights in service
                store.roll_back(probe, leaving.weights)
            except StoreError as error:
                raise StoreError(f"The roll-back is in force, but a restart would undo it. {error}") from error

    def resume(self, probe: str | None) -> None:
        with self._changing:
            store, state = self._store_for(probe), self._state(probe)
            if not state.held:
                raise UpdateError(f"Updates for the probe {probe!r} are not held. Check its name.")
            store.resume(str(probe))
            state.held = False

    def _no_updates(self, probe: str | None) -> str | None:
        if not isinstance(self.engine, A2AEngine) or self.engine.manifest.preset != "edge":
            return "Only the edge denoiser takes updates."
        if self.store is None:
            return "This engine takes no updates. Export it with release 0.3 or later, and with no --fixed-weights."
        if probe is None:
            return "Weights belong to a probe, and none is named. Pass --probe to run, or ?probe= with each frame."
        return None

    def _store_for(self, probe: str | None) -> Store:
        if reason := self._no_updates(probe):
            raise UpdateError(reason)
        assert self.store is not None
        return self.store

    def _state(self, probe: str | None) -> _Probe:
        if state := self._probes.get(probe):
            return state
        with self._changing:
            state = _Probe(self.built_in)
            if self.store is not None and probe is not None:
                try:
                    state.held, state.history = self.store.is_held(probe), self.store.history(probe)
                except StoreError as error:
                    log.error("%s", fault := f"The engine's own weights are in service. {error}")
                    state.fault = fault
                self._restore(probe, state, self.store)
            if len(self._probes) >= MOST_PROBES:
                del self._probes[next(name for name in self._probes if name != self.probe)]
            return self._probes.setdefault(probe, state)

    def _restore(self, probe: str, state: _Probe, store: Store) -> None:
        """Serve the newest stored weights that were not rolled back, and that still pass their checks here."""
        assert isinstance(self.engine, A2AEngine)
        for entry in (entry for entry in state.history if not entry.rolled_back):
            try:
                weights, update = unsealed(store.content(entry.weights))
                if (weights, update.probe) != (entry.weights, probe):
                    raise UpdateError("They are filed under another name or probe than their own.")
                state.serving = Serving(checks.engine_with(update, self.engine), weights)
                return
            except (UpdateError, StoreError) as error:
                state.fault = f"The stored weights {entry.weights[:12]} were passed over for older ones. {error}"
                log.error("%s", state.fault)
        state.serving = self.built_in
