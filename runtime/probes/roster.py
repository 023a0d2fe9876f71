"""The probes that a run has in memory."""

import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.probes.acquisition import acquisition_of
from usct_edge.runtime.probes.probe import Probe
from usct_edge.runtime.probes.store import Store
from usct_edge.runtime.probes.update import UpdateError, unsealed

MAX_PROBES = 4  # Beyond this, the least recently used probe is evicted, and is loaded again when it returns.


class Roster:
    """An LRU cache of probes, by name. Loading one probe never blocks another."""

    def __init__(self, model: Model[Any], store: Path | None = None, first: str | None = None) -> None:
        """Load the probe that is expected `first`. With no `store` folder, all probes have the engine's own weights."""
        self.model = model
        self.store = None
        manifest = model.engine.manifest
        if store is not None and model.why_no_updates is None:
            self.store = Store(store, model)
            model.engine.backend.updated(manifest).close()  # The first update is slow, so do it before frames arrive.
        self._probes: OrderedDict[str | None, Probe] = OrderedDict()
        self._lock = threading.Lock()  # The lock is never held during disk I/O.
        self._used(first).weights.load()

    @property
    def last_used(self) -> Probe:
        """The probe that the latest frame came from. It may still be loading."""
        with self._lock:
            return next(reversed(self._probes.values()))

    def in_use(self, name: str | None, grid: Grid | None = None) -> Probe:
        """Return a frame's probe, marked as used, and load the weights that the store now has for the frame's grid.

        Raises FrameError if the engine is for another probe.
        """
        probe = self._used(name)
        probe.weights.load(acquisition_of(grid))
        return probe

    def named(self, name: str | None) -> Probe:
        """Return a loaded probe for inspection or change, without marking it as recently used."""
        probe = self._find(name, is_in_use=False)
        probe.weights.load()
        return probe

    def offer(self, content: bytes) -> Probe:
        """Put a serialised update in service, and return its probe. Raises UpdateError if the update is refused."""
        weights, update = unsealed(content)
        probe = self.named(update.probe)
        if update.acquisition_since not in (None, probe.acquisition_since):
            raise UpdateError(
                "The probe's pixel spacing may have changed during the fit, so it is unknown which frames the update "
                "was fitted to. Fit it again. If two spacings alternate, send each under a probe name of its own."
            )
        probe.weights.offer(weights, update, content, next(reversed(probe.recent()), None))
        return probe

    def require_stored(self, name: str | None) -> None:
        """Raise UsctError unless the probe's stored weights loaded.

        Unlike live imaging, a recording can wait for a fix.
        """
        weights = self.named(name).weights
        if self.store is None or name is None:
            raise UsctError(f"--store is of no use here. {weights.why_no_updates}")
        current = weights.load()
        acquisitions = sorted({entry.acquisition for entry in current.stored.history})
        for choice in (current, *map(weights.load, acquisitions)):
            if choice.fault:
                raise UsctError(choice.fault)
        if not acquisitions and current.stored.of_other_fits:
            raise UsctError(
                f"The weights that {self.store.path} has for the probe {name!r} improved another fit or network than "
                "this engine's. Run the engine that they were adapted on, or leave out --store."
            )
        if not acquisitions:
            raise UsctError(f"{self.store.path} has no weights for the probe {name!r}. Check both names.")

    def _used(self, name: str | None) -> Probe:
        if name is not None and self.model.fitted_for not in (None, name):
            raise FrameError(
                Code.WRONG_PROBE,
                f"The engine was fitted for the probe {self.model.fitted_for!r}, not {name!r}.",
                "Fit one for this probe, or serve several with the bundled engine and usct-edge adapt.",
            )
        return self._find(name, is_in_use=True)

    def _find(self, name: str | None, is_in_use: bool) -> Probe:
        with self._lock:
            if name not in self._probes:
                self._probes[name] = Probe(name, self.model, self.store)
                self._probes.move_to_end(name, last=False)
            if is_in_use:
                self._probes.move_to_end(name)
            probe = self._probes[name]
            # An inspected probe gets one extra slot, so that it does not evict a probe that is in use.
            self._retire_beyond(MAX_PROBES if is_in_use else MAX_PROBES + 1, probe)
        return probe

    def _retire_beyond(self, most: int, kept: Probe) -> None:
        evictable = [each for each in self._probes.values() if not each.weights.must_stay_in_memory]
        for probe in [each for each in evictable if each is not kept][: max(0, len(evictable) - most)]:
            probe.is_retired = True
            del self._probes[probe.name]
