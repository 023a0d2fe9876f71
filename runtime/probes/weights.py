"""The choice of the weights that serve one probe: updates, roll-backs and the hold on updates.

Each set of weights has its own engine, which never changes. A swap is therefore one assignment, and a frame is served
by the engine that it was given. A frame never sees two sets of weights, and never waits for a trainer.
"""

import logging
import threading
from typing import Any, NamedTuple

from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.probes.store import Entry, Store, StoreError
from usct_edge.runtime.probes.update import Update, UpdateError, unsealed
from usct_edge.runtime.probes.update_checks import engine_with

log = logging.getLogger(__name__)


class Serving(NamedTuple):
    """An engine and the identity of its weights."""

    engine: Engine
    weights: str  # the SHA-256 of an update, or of the engine's file


class ProbeWeights:
    """One probe's active weights and history.

    With no `store` or no probe name, it serves only the engine's own weights.
    """

    def __init__(self, probe: str | None, model: Model[Any], store: Store | None) -> None:
        self.probe = probe
        self.model = model
        self.store = store
        self.serving = self.built_in = Serving(model.engine, model.engine.backend.digest)
        self.is_held = False  # A roll-back puts further updates on hold.
        self.fault: str | None = None  # why stored weights are not in service
        self.history: list[Entry] = []
        self._has_unstored_roll_back = False
        self._is_loaded = False
        self._change_lock = threading.Lock()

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
        return self._has_unstored_roll_back or self._change_lock.locked()

    def load(self) -> None:
        """Put the stored weights in service. Only the first call does anything, and later ones wait for it."""
        if self._is_loaded:
            return
        with self._change_lock:
            if not self._is_loaded and self.store is not None and self.probe is not None:
                try:
                    self.is_held = self.store.is_held(self.probe)
                    self.history = self.store.history(self.probe)
                except StoreError as error:
                    self.fault = f"The engine's own weights are in service. {error}"
                    log.error("%s", self.fault)
                self._restore(self.store)
            self._is_loaded = True

    def offer(self, weights: str, update: Update, content: bytes, recent: Served | None) -> None:
        """Check an update on a `recent` frame, store it, and put it in service. Raises UpdateError if it is refused.

        `weights` is the update's SHA-256, and `content` is the update as it was sent.
        """
        with self._change_lock:
            probe, store = self._require_updates()
            if recent is None:
                raise UpdateError(f"The update is for the probe {probe!r}, which is not in use here.")
            if self.is_held:
                raise UpdateError("Updates are held since a roll-back. To take them again: usct-edge rollback --resume")
            if update.parent != self.serving.weights:
                raise UpdateError("The update was judged against weights that are no longer active. Fit it again.")
            engine = engine_with(update, self.model.engine)
            if harm := self.model.harm_of_update(engine, recent):
                raise UpdateError(harm)
            store.add(weights, update, content)
            self.serving = Serving(engine, weights)
            self.fault = None
            self.history = store.history(probe)

    def roll_back(self) -> None:
        """Return to the previous weights, and hold further updates, or the trainer would undo this within seconds."""
        with self._change_lock:
            (probe, store) = self._require_updates()
            outgoing = self.serving
            if outgoing is self.built_in:
                raise UpdateError(f"The probe {probe!r} is on the engine's own weights, and there are none before.")
            for entry in self.history:
                entry.rolled_back |= entry.weights == outgoing.weights
            self.is_held = True
            self._restore(store)
            try:  # This comes last, so that a full disk cannot keep bad weights in service.
                store.roll_back(probe, outgoing.weights)
            except StoreError as error:
                self._has_unstored_roll_back = True
                raise StoreError(f"The roll-back is in force, but a restart would undo it. {error}") from error

    def resume(self) -> None:
        """End the hold that a roll-back began."""
        with self._change_lock:
            probe, store = self._require_updates()
            if not self.is_held:
                raise UpdateError(f"Updates for the probe {probe!r} are not held. Check its name.")
            store.resume(probe)
            self.is_held = False

    def _require_updates(self) -> tuple[str, Store]:
        if reason := self.why_no_updates:
            raise UpdateError(reason)
        assert self.probe is not None and self.store is not None
        return self.probe, self.store

    def _restore(self, store: Store) -> None:
        """Serve the newest stored weights that were not rolled back, and that still pass their checks here."""
        for entry in (entry for entry in self.history if not entry.rolled_back):
            try:
                weights, update = unsealed(store.content(entry.weights))
                if (weights, update.probe) != (entry.weights, self.probe):
                    raise UpdateError("They are filed under another name or probe than their own.")
                self.serving = Serving(engine_with(update, self.model.engine), weights)
                return
            except (UpdateError, StoreError) as error:
                self.fault = f"The stored weights {entry.weights[:12]} were passed over for older ones. {error}"
                log.error("%s", self.fault)
        self.serving = self.built_in
