"""Whether a frame's first arrivals fit the geometry. One that does not would give a plausible, wrong map."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.geometry import FASTEST_M_S, SLOWEST_M_S, Geometry
from usct_edge.runtime.health import Health

ACTION = "check the order of paths and elements, and each path's start time, against the model's geometry"
COARSE_PERIODS = 3.5  # The graph times arrivals in blocks of about five periods.
PULSE_PERIODS = 0.4
CROSSING_M_S = 1380, 1900  # the mean speed across a body, for the typical ray
LEAST_SHARE = 0.6  # of a path's live traces; bone may divert the rest


class ArrivalCheck:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.fires, self.listens = np.array(geometry.path_probes).T
        crosses = (self.fires != self.listens)[:, None, None]
        slack_us = COARSE_PERIODS / geometry.pulse_mhz
        self.earliest_us = np.where(crosses, *map(geometry.arrival_us, (CROSSING_M_S[1], FASTEST_M_S))) - slack_us
        self.latest_us = np.where(crosses, *map(geometry.arrival_us, (CROSSING_M_S[0], SLOWEST_M_S))) + slack_us
        self.recorded = self.latest_us < geometry.duration_us + 2 * slack_us
        self.apart_mm = abs(geometry.offset_mm)
        self.pulse_us = geometry.arrival_us(1500)

    def contradiction(self, frame: NDArray[Any], arrival_us: NDArray[np.float32], health: Health) -> str | None:
        """Takes the frame (path, source, time, receiver) and the graph's arrivals (path, source, receiver)."""
        live = health.transmitters.live[self.fires, :, None] & health.receivers.live[self.listens, None] & self.recorded
        on_time = live & (arrival_us >= self.earliest_us) & (arrival_us <= self.latest_us)
        for path in np.flatnonzero(on_time.sum((1, 2)) < LEAST_SHARE * live.sum((1, 2))):
            middle_us = (self.earliest_us[path] + self.latest_us[path]) / 2
            found, due = (np.median(times[live[path]]) for times in (arrival_us[path], middle_us))
            return (
                f"{self._name(path)} has {1 - on_time[path].sum() / live[path].sum():.0%} of its first arrivals where "
                f"the geometry rules them out (typically at {found:.0f} us, where about {due:.0f} us is due)"
            )
        for path in self.geometry.echo_paths:
            late_us = self._pulse_lateness_us(frame[path], live[path], self.pulse_us[path])
            if abs(late_us) > PULSE_PERIODS / self.geometry.pulse_mhz:
                when = "later" if late_us > 0 else "earlier"
                return f"on {self._name(path)} the pulse peaks {abs(late_us):.1f} us {when} than the geometry has it"
        return None

    def _pulse_lateness_us(self, shots: NDArray[Any], live: NDArray[np.bool_], due_us: NDArray[np.float64]) -> float:
        """Beside a source, tissue has had no distance in which to delay the pulse."""
        sources = np.flatnonzero(live.any(1))
        receivers = np.where(live, self.apart_mm, np.inf)[sources].argmin(1)
        due_us = due_us[sources, receivers]
        samples = int((due_us.max() + 3 * COARSE_PERIODS / self.geometry.pulse_mhz) * self.geometry.rate_mhz)
        traces = shots[sources, :samples, receivers].astype(np.float64)
        late_us = np.sort(abs(traces).argmax(1) / self.geometry.rate_mhz - due_us)
        return float(late_us[len(late_us) // 2]) if len(late_us) else 0.0

    def _name(self, path: int) -> str:
        return f"path {path} ({self.geometry.paths[path].source} to {self.geometry.paths[path].receiver})"
