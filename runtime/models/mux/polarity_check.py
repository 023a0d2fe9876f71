"""Receivers wired the wrong way round. They cancel their neighbours when pooled, and so spoil the map."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.models.mux.geometry import TISSUE_M_S, Geometry
from usct_edge.runtime.models.mux.health import Diagnosis

REACH = 4  # wavelengths from a source, within which tissue cannot move the direct wave out of its window
WINDOW_PERIODS = -0.9, 1.0
LEAST_LEAN = 0.08  # of a pulse's whole swing; a clean one leans by about 0.2 towards its peak


class PolarityCheck:
    def __init__(self, geometry: Geometry) -> None:
        _, _, samples, self.receivers = geometry.frame_shape
        near = abs(geometry.offset_mm) <= REACH * geometry.wavelength_mm
        self.probe, self.source, self.receiver = np.nonzero([near, near])
        self.path = np.array(geometry.echo_paths)[self.probe]
        peak = geometry.arrival_us(TISSUE_M_S)[self.path, self.source, self.receiver] * geometry.rate_mhz
        window = np.arange(*(periods * geometry.rate_mhz / geometry.pulse_mhz for periods in WINDOW_PERIODS))
        # The record's last sample stands for the trace at rest.
        self.sample = (
            np.vstack([peak + window[:, None], np.full_like(peak, samples)]).round().astype(int).clip(0, samples - 1)
        )
        self.shot = self.probe * len(near) + self.source

    def diagnose(self, frame: NDArray[Any], live: NDArray[np.bool_]) -> Diagnosis | None:
        """Takes the frame (path, source, time, receiver), and which of its traces are live."""
        values = frame[self.path, self.source, self.sample, self.receiver].astype(float)
        high, low = values[:-1].max(0) - values[-1], values[:-1].min(0) - values[-1]
        clear = live[self.path, self.source, self.receiver] & (abs(high + low) > LEAST_LEAN * (high - low))
        sign = np.sign(high + low) * clear
        # A whole shot may have either sign, so each receiver is held to the others that heard that shot.
        against = sign * np.where(np.bincount(self.shot, sign)[self.shot] < 0, -1, 1) < 0
        if not against.any():
            return None
        numbers = np.unique((self.probe * self.receivers + self.receiver)[against]).tolist()
        return Diagnosis(
            Code.WRONG_POLARITY,
            f"receivers differ in polarity from their neighbours, such as {numbers[:8]}",
            "mend their wiring, or negate their samples",
        )
