"""The probes that a run has in memory."""

import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.probes.probe import Probe
from usct_edge.runtime.probes.store import Store
from usct_edge.runtime.probes.update import unsealed

MOST_PROBES = 4  # The one that sent a frame longest ago then leaves memory, and is loaded again when it returns.


class Roster:
    """Finds each probe by its name. Loading one never holds up another."""

    def __init__(self, model: Model[Any], store: Path | None = None, first: str | None = None) -> None:
        """Load the probe that is expected `first`. With no `store` folder, all probes have the engine's own weights."""
        self.model = model
        self.store = None
        manifest = model.engine.manifest
        if store is not None and model.why_no_updates is None:
            self.store = Store(store, str(manifest.base_sha256))
            model.engine.backend.updated(manifest).close()  # The first time is slow, and no frame is waiting yet.
        self._probes: OrderedDict[str | None, Probe] = OrderedDict()
        self._lock = threading.Lock()  # It is never held during disk I/O.
        self.in_use(first)

    @property
    def last_used(self) -> Probe:
        """The probe that the latest frame came from. It may still be loading."""
        with self._lock:
            return next(reversed(self._probes.values()))

    def in_use(self, name: str | None) -> Probe:
        """Return the probe that a frame came from, loaded. Raises FrameError if this engine may not serve it."""
        if name is not None and self.model.fitted_for not in (None, name):
            raise FrameError(
                Code.WRONG_PROBE,
                f"The engine was fitted for the probe {self.model.fitted_for!r}, not {name!r}.",
                "Fit one for this probe, or serve several with the bundled engine and usct-edge adapt.",
            )
        return self._find(name, is_in_use=True)

    def named(self, name: str | None) -> Probe:
        """Return a probe, loaded, to look at or to change. Asking for it does not count as using it."""
        return self._find(name, is_in_use=False)

    def offer(self, content: bytes) -> Probe:
        """Put an update in service as it was sent, and return its probe. Raises UpdateError if it is refused."""
        weights, update = unsealed(content)
        probe = self.named(update.probe)
        probe.weights.offer(weights, update, content, next(reversed(probe.recent()), None))
        return probe

    def require_stored(self, name: str | None) -> None:
        """Raise UsctError unless the probe has stored weights. A recording, unlike live imaging, can wait for them."""
        weights = self.named(name).weights
        if self.store is None or name is None:
            raise UsctError(f"--store is of no use here. {weights.why_no_updates}")
        if weights.fault or not weights.history:
            raise UsctError(
                weights.fault or f"{self.store.path} has no weights for the probe {name!r}. Check both names."
            )

    def _find(self, name: str | None, is_in_use: bool) -> Probe:
        with self._lock:
            if name not in self._probes:
                self._probes[name] = Probe(name, self.model, self.store)
                self._probes.move_to_end(name, last=False)
            if is_in_use:
                self._probes.move_to_end(name)
            probe = self._probes[name]
            # A probe that is only looked at gets one place more, so that it pushes out no probe that is in use.
            self._retire_beyond(MOST_PROBES if is_in_use else MOST_PROBES + 1, probe)
        probe.weights.load()
        return probe

    def _retire_beyond(self, most: int, kept: Probe) -> None:
        free = [each for each in self._probes.values() if not each.weights.must_stay_in_memory]
        for probe in [each for each in free if each is not kept][: max(0, len(free) - most)]:
            probe.is_retired = True
            del self._probes[probe.name]
