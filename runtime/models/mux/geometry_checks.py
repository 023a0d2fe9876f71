"""Checks that a frame matches the geometry. A frame that does not would give a plausible but wrong map."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.engines.selftest import Outputs
from usct_edge.runtime.models.mux import raw_checks
from usct_edge.runtime.models.mux.geometry import FASTEST_M_S, SLOWEST_M_S, Geometry
from usct_edge.runtime.models.mux.health import Diagnosis, Health
from usct_edge.runtime.models.mux.polarity_check import PolarityCheck

ACTION = "check the order of paths and elements, and each path's start time, against the model's geometry"
COARSE_PERIODS = 3.5  # The graph measures arrival times in blocks of about five periods.
PULSE_PERIODS = 0.4
RECIPROCITY_PERIODS = 0.75
CROSSING_M_S = 1430, 1640  # the range of a typical ray's mean speed through the body
MIN_SHARE = 0.5  # This share of a path's live traces must arrive on time. Bone may divert the rest.
CLEAR_SHOT_DB = 15.0  # the SNR that a shot needs for the reciprocity and polarity checks
CLEAR_RECEIVER_DB = 28.0  # the SNR that a receiver needs for the polarity check
MIN_PAIRS = 8


class FrameCheck:
    """The checks of arrival times, raw data, reciprocity and polarity, precomputed for one geometry."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.fires, self.listens = geometry.fires, geometry.listens
        self.echoes, self.throughs = geometry.echo_paths, geometry.through_paths
        crosses = (self.fires != self.listens)[:, None, None]
        self.slack_us = COARSE_PERIODS / geometry.pulse_mhz
        self.earliest_us = np.where(crosses, *map(geometry.arrival_us, (CROSSING_M_S[1], FASTEST_M_S))) - self.slack_us
        self.latest_us = np.where(crosses, *map(geometry.arrival_us, (CROSSING_M_S[0], SLOWEST_M_S))) + self.slack_us
        self.recorded = self.latest_us < geometry.duration_us + 2 * self.slack_us
        self.polarity = PolarityCheck(geometry)
        self.apart_mm = abs(geometry.offset_mm)
        self.pulse_us = geometry.arrival_us(FASTEST_M_S), geometry.arrival_us(SLOWEST_M_S)
        self.nearest_receiver = self.apart_mm.argmin(1)  # for each source
        self.is_colocated = self.apart_mm.min(1) < geometry.wavelength_mm / 2

    def diagnose(self, frame: NDArray[Any], outputs: Outputs, health: Health) -> Diagnosis | None:
        """Return the first fault found in a (path, source, time, receiver) frame and its graph outputs, or None."""
        firing = health.transmitters.live[self.fires]
        live = firing[..., None] & health.receivers.live[self.listens, None] & self.recorded
        if reason := self._impossible_arrivals(outputs["arrival_us"], live):
            return Diagnosis(Code.WRONG_GEOMETRY, reason, ACTION)
        probe, source = np.nonzero(live[self.echoes].any(2))
        path = np.array(self.echoes)[probe]
        receiver = np.where(live[path, source], self.apart_mm[source], np.inf).argmin(1)
        nearest_traces = frame[path, source, :, receiver].astype(float)
        crossing_db = health.transmitters.live_mean(outputs["crossing_db"])
        # A probe's gain raises one direction's level as much as it lowers the other's, so it cancels in the mean.
        period = self.geometry.rate_mhz / self.geometry.pulse_mhz
        if processed := raw_checks.diagnose(nearest_traces, float(crossing_db.mean()), period):
            return processed
        clear = live & (outputs["shot_snr_db"] > CLEAR_SHOT_DB)[..., None]
        if reason := self._mistimed_pulse(nearest_traces, (path, source, receiver)) or self._broken_reciprocity(
            outputs["arrival_us"], clear
        ):
            return Diagnosis(Code.WRONG_GEOMETRY, reason, ACTION)
        return self.polarity.diagnose(frame, clear & (health.receivers.snr_db > CLEAR_RECEIVER_DB)[self.listens, None])

    def _impossible_arrivals(self, arrival_us: NDArray[np.float32], live: NDArray[np.bool_]) -> str | None:
        wrong = live & ((arrival_us < self.earliest_us) | (arrival_us > self.latest_us))
        for path in np.flatnonzero(wrong.sum((1, 2)) > (1 - MIN_SHARE) * live.sum((1, 2))).tolist():
            found, early, late = (
                np.median(t[path][wrong[path]]) for t in (arrival_us, self.earliest_us, self.latest_us)
            )
            return (
                f"{self._name(path)} has {wrong[path].sum() / live[path].sum():.0%} of its first arrivals where the "
                f"geometry rules them out (typically at {found:.0f} us, where {max(early, 0):.0f} to {late:.0f} is due)"
            )
        return None

    def _mistimed_pulse(self, nearest_traces: NDArray[np.float64], where: tuple[NDArray[np.intp], ...]) -> str | None:
        """Check the pulse's time next to each source, where the path is too short for tissue to delay it."""
        peak_us = abs(nearest_traces - nearest_traces.mean(1, keepdims=True)).argmax(1) / self.geometry.rate_mhz
        late_us = peak_us - peak_us.clip(self.pulse_us[0][where], self.pulse_us[1][where])
        wrong = np.flatnonzero(abs(late_us) > PULSE_PERIODS / self.geometry.pulse_mhz)
        if not len(wrong):
            return None
        numbers = (self.fires[where[0]] * len(self.nearest_receiver) + where[1])[wrong].tolist()
        whose = "every transmitter" if len(wrong) == len(nearest_traces) else f"transmitters {numbers}"
        when = "later" if late_us[wrong[0]] > 0 else "earlier"
        return f"beside {whose}, the pulse peaks {abs(late_us[wrong[0]]):.1f} us {when} than the geometry has it"

    def _broken_reciprocity(self, arrival_us: NDArray[np.float32], clear: NDArray[np.bool_]) -> str | None:
        """Check that the travel time between two positions is the same in both directions."""
        forward, backward = self.throughs
        pairs = (
            clear[forward][:, self.nearest_receiver]
            & clear[backward][:, self.nearest_receiver].T
            & self.is_colocated
            & self.is_colocated[:, None]
        )
        lead_us = self.geometry.paths[forward].start_us - self.geometry.paths[backward].start_us
        difference_us = (
            arrival_us[forward][:, self.nearest_receiver] + lead_us - arrival_us[backward][:, self.nearest_receiver].T
        )[pairs]
        # Traces with the same start time are cut into the same blocks, so their timing errors cancel.
        allowed_us = self.slack_us if lead_us else RECIPROCITY_PERIODS / self.geometry.pulse_mhz
        if (
            len(difference_us) < MIN_PAIRS
            or abs(difference_us.clip(-2 * self.slack_us, 2 * self.slack_us).mean()) < allowed_us
        ):
            return None
        names = f"{self._name(forward)} and {self._name(backward)}"
        return f"between the same places, {names} differ by {abs(difference_us.mean()):.1f} us"

    def _name(self, path: int) -> str:
        return f"path {path} ({self.geometry.paths[path].source} to {self.geometry.paths[path].receiver})"
