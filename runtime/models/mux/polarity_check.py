"""Detection of receivers with inverted polarity. They cancel their neighbours when pooled, which corrupts the map."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.models.mux.geometry import TISSUE_M_S, Geometry
from usct_edge.runtime.models.mux.health import Diagnosis

REACH = 4  # Within this many wavelengths of a source, tissue cannot move the direct wave out of its window.
WINDOW_PERIODS = -0.9, 1.0
MIN_ASYMMETRY = 0.08  # as a share of the peak-to-peak amplitude; a clean pulse has about 0.2, towards its peak


class PolarityCheck:
    """A check of the direct wave's sign at the receivers near each source, precomputed for one geometry."""

    def __init__(self, geometry: Geometry) -> None:
        _, _, samples, self.receivers = geometry.frame_shape
        near = abs(geometry.offset_mm) <= REACH * geometry.wavelength_mm
        self.probe, self.source, self.receiver = np.nonzero([near, near])
        self.path = np.array(geometry.echo_paths)[self.probe]
        peak = geometry.arrival_us(TISSUE_M_S)[self.path, self.source, self.receiver] * geometry.rate_mhz
        window = np.arange(*(periods * geometry.rate_mhz / geometry.pulse_mhz for periods in WINDOW_PERIODS))
        # The trace's last sample serves as its baseline.
        self.sample = (
            np.vstack([peak + window[:, None], np.full_like(peak, samples)]).round().astype(int).clip(0, samples - 1)
        )
        self.shot = self.probe * len(near) + self.source

    def diagnose(self, frame: NDArray[Any], live: NDArray[np.bool_]) -> Diagnosis | None:
        """Return a diagnosis if some receivers are inverted, or else None.

        `frame` is (path, source, time, receiver). `live` is a (path, source, receiver) mask of the traces to use.
        """
        values = frame[self.path, self.source, self.sample, self.receiver].astype(float)
        high, low = values[:-1].max(0) - values[-1], values[:-1].min(0) - values[-1]
        clear = live[self.path, self.source, self.receiver] & (abs(high + low) > MIN_ASYMMETRY * (high - low))
        sign = np.sign(high + low) * clear
        # A whole shot may have either sign, so each receiver is compared with the others for the same shot.
        inverted = sign * np.where(np.bincount(self.shot, sign)[self.shot] < 0, -1, 1) < 0
        if not inverted.any():
            return None
        numbers = np.unique((self.probe * self.receivers + self.receiver)[inverted]).tolist()
        return Diagnosis(
            Code.WRONG_POLARITY,
            f"receivers differ in polarity from their neighbours, such as {numbers[:8]}",
            "repair their wiring, or negate their samples",
        )
