"""The choice of the weights that serve one probe at each acquisition: updates, roll-backs and the hold on updates.

The store decides, and is consulted for every frame, so all the services on one store agree. Each set of weights has its
own engine, which never changes, so a frame never sees two sets of weights. A frame never waits for a trainer.
"""

import logging
import threading
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.probes.acquisition import UNKNOWN, UNRECORDED, acquisition_of
from usct_edge.runtime.probes.store import HELD, OUTDATED, Entry, Store, Stored, StoreError
from usct_edge.runtime.probes.update import Update, UpdateError, unsealed
from usct_edge.runtime.probes.update_checks import engine_with

MAX_ACQUISITIONS = 16  # in memory for each probe. It is more than the frames that can be on their way to the engine.

log = logging.getLogger(__name__)


class Serving(NamedTuple):
    """An engine and the identity of its weights."""

    engine: Engine
    weights: str  # the SHA-256 of an update, or of the engine's file


class Choice(NamedTuple):
    """The weights that serve one acquisition, and the state of the store from which they were chosen."""

    serving: Serving
    stored: Stored = Stored()
    fault: str | None = None  # why stored weights are not in service
    turn: int = -1  # A choice that was begun later has a higher turn.


class ProbeWeights:
    """One probe's active weights and history, for each acquisition.

    With no `store` or no probe name, it serves only the engine's own weights.
    """

    def __init__(self, probe: str | None, model: Model[Any], store: Store | None) -> None:
        self.probe = probe
        self.model = model
        self.store = store
        self.built_in = Serving(model.engine, model.engine.backend.digest)
        self.last_served: str | None = None  # the acquisition of the latest served frame
        self._stored = Stored()
        self._choices: dict[str, Choice] = {}  # by acquisition
        self._turns = count()
        self._offered = self.built_in  # the update that is being stored, so that no frame has to load it again
        self._unusable: dict[str, str] = {}  # why stored updates failed their checks, by their SHA-256
        self._unstored_roll_backs: frozenset[str] = frozenset()
        self._choices_lock = threading.Lock()  # It is never held during disk I/O.
        self._change_lock = threading.Lock()  # No frame takes it.

    @property
    def why_no_updates(self) -> str | None:
        """The reason why this probe can take no updates, or None if it can."""
        if reason := self.model.why_no_updates:
            return reason
        if self.probe is None:
            return "Weights belong to a probe, and none is named. Pass --probe to run, or ?probe= with each frame."
        return None if self.store else "This run has no probe store. Pass --store."

    @property
    def must_stay_in_memory(self) -> bool:
        """Whether eviction would lose state: a roll-back is not stored, or a change is in progress."""
        return bool(self._unstored_roll_backs) or self._change_lock.locked()

    @property
    def acquisition(self) -> str:
        """The acquisition of the latest served frame or, before any, that of the newest stored update."""
        history = self._stored.history
        return self.last_served or (history[0].acquisition if history else UNKNOWN)

    def chosen(self, acquisition: str) -> Choice:
        """Return the latest choice that `load` made for an acquisition. It reads no file and takes no lock."""
        return self._choices.get(acquisition) or Choice(self.built_in)

    def load(self, acquisition: str | None = None) -> Choice:
        """Put the weights that the store now has for an acquisition in service. The default is `self.acquisition`.

        Updates whose spacing was not recorded are assigned to the first acquisition that is named here.
        """
        if self.store is None or self.probe is None:
            return Choice(self.built_in)
        turn = next(self._turns)
        unstored = self._unstored_roll_backs  # A roll-back leaves this set only once the store has it.
        fault = None
        try:
            stored = self._stored = self.store.read(self.probe, self._stored)
            if acquisition not in (None, UNRECORDED) and (unassigned := stored.history_at(UNRECORDED)):
                self.store.assign(unassigned, str(acquisition))
                log.warning("The stored weights of %r recorded no spacing, and now serve %s.", self.probe, acquisition)
                stored = self._stored = self.store.read(self.probe, stored)
        except StoreError as error:
            stored = Stored()
            fault = f"The engine's own weights are in service. {error}"
        if unstored:
            history = (replace(each, rolled_back=True) if each.weights in unstored else each for each in stored.history)
            stored = stored._replace(is_held=True, history=tuple(history))
        acquisition = acquisition or self.acquisition
        serving, passed_over = self._newest_usable(self.store, stored.history_at(acquisition))
        choice = Choice(serving, stored, fault or passed_over, turn)
        self._put_in_service(acquisition, choice)
        return choice

    def offer(self, weights: str, update: Update, content: bytes, recent: Served | None) -> None:
        """Check an update on a `recent` frame, store it, and put it in service. Raises UpdateError if it is refused.

        `weights` is the update's SHA-256, and `content` is the update as it was sent.
        """
        with self._change_lock:
            probe, store = self._require_updates()
            if recent is None:
                raise UpdateError(f"The update is for the probe {probe!r}, which is not in use here.")
            if (in_use := acquisition_of(recent.frame.grid)) != update.acquisition:
                raise UpdateError(
                    f"The update was fitted at {update.acquisition}, but the probe is in use at {in_use}. Fit it "
                    "again, with this release's usct-edge adapt."
                )
            current = self.load(in_use)
            if current.stored.is_held:
                raise UpdateError(HELD)
            if update.parent != current.serving.weights:
                raise UpdateError(OUTDATED)
            engine = engine_with(update, self.model.engine)
            if harm := self.model.harm_of_update(engine, recent):
                raise UpdateError(harm)
            self._offered = Serving(engine, weights)
            try:
                store.add(weights, update, content, current.stored)
                self._unusable.pop(weights, None)
                self.load(in_use)
            finally:
                self._offered = self.built_in

    def roll_back(self) -> None:
        """Return to the previous weights, and hold further updates, or the trainer would undo this within seconds."""
        with self._change_lock:
            probe, store = self._require_updates()
            outgoing = self.load(acquisition := self.acquisition).serving
            if outgoing is self.built_in:
                raise UpdateError(
                    f"The probe {probe!r} is on the engine's own weights at {acquisition}, and there are none before."
                )
            self._unstored_roll_backs |= {outgoing.weights}
            self.load(acquisition)
            try:  # This comes last, so that a full disk cannot keep bad weights in service.
                self._store_roll_backs(store, probe)
            except StoreError as error:
                raise StoreError(
                    f"The roll-back is in force, but only in this service, and a restart would undo it. {error}"
                ) from error

    def resume(self) -> None:
        """End the hold that a roll-back began."""
        with self._change_lock:
            probe, store = self._require_updates()
            if not self.load().stored.is_held:
                raise UpdateError(f"Updates for the probe {probe!r} are not held. Check its name.")
            if self._unstored_roll_backs:
                self._store_roll_backs(store, probe)
            store.resume(probe)
            self.load()

    def _require_updates(self) -> tuple[str, Store]:
        if reason := self.why_no_updates:
            raise UpdateError(reason)
        assert self.probe is not None and self.store is not None
        return self.probe, self.store

    def _store_roll_backs(self, store: Store, probe: str) -> None:
        store.roll_back(probe, self._unstored_roll_backs)
        self._unstored_roll_backs = frozenset()

    def _newest_usable(self, store: Store, history: list[Entry]) -> tuple[Serving, str | None]:
        """Return the newest weights that were not rolled back and pass their checks, and why any newer ones failed."""
        fault = None
        for entry in (entry for entry in history if not entry.rolled_back):
            if (reason := self._unusable.get(entry.weights)) is None:
                try:
                    return self._serving_of(store, entry), fault
                except UpdateError as error:
                    reason = self._unusable[entry.weights] = str(error)
                except StoreError as error:
                    reason = str(error)
            fault = f"The stored weights {entry.weights[:12]} were passed over for older ones. {reason}"
        return self.built_in, fault

    def _serving_of(self, store: Store, entry: Entry) -> Serving:
        """Return the engine of a stored update, which is loaded and checked unless it is in memory."""
        for serving in (self._offered, self.chosen(entry.acquisition).serving):
            if serving.weights == entry.weights:
                return serving
        weights, update = unsealed(store.content(entry.weights))
        is_at_own_spacing = update.acquisition in (entry.acquisition, UNRECORDED)
        if (weights, update.probe) != (entry.weights, self.probe) or not is_at_own_spacing:
            raise UpdateError("They are filed under another name, probe or spacing than their own.")
        return Serving(engine_with(update, self.model.engine), weights)

    def _put_in_service(self, acquisition: str, choice: Choice) -> None:
        """Keep a choice unless one that began later is already kept, and log any new reason for unused weights."""
        with self._choices_lock:
            previous = self.chosen(acquisition)
            if choice.turn < previous.turn:
                return
            choices = dict(self._choices)
            if acquisition not in choices and len(choices) >= MAX_ACQUISITIONS:
                # A choice of the engine's own weights goes first, because `chosen` gives those without it.
                del choices[
                    min(choices, key=lambda key: (choices[key].serving is not self.built_in, choices[key].turn))
                ]
            self._choices = choices | {acquisition: choice}
        stored = choice.stored
        if choice.fault and choice.fault != previous.fault:
            log.error("%s", choice.fault)
        elif previous.turn < 0 and (stored.history or stored.of_other_fits) and not stored.history_at(acquisition):
            log.warning(
                "The probe %r is on the engine's own weights at %s. Its stored weights are for %s.",
                self.probe,
                acquisition,
                ", ".join(sorted({entry.acquisition for entry in stored.history})) or "another fit or network",
            )
