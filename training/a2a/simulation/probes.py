"""The arrays that `simulate sau` images its phantoms with, and their transmits."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from usct_edge.training.a2a.simulation.phantoms import TOP_MM, WIDTH_MM, Points

SPEED_M_S = 1540.0
BANDWIDTH = 0.74  # of the pulse-echo response at -6 dB, as a share of the centre frequency
KERF_M = 0.05e-3
SAMPLES_PER_PERIOD = 4
SOURCE_Z_M = -1.28e-3  # of a diverging wave's virtual source
STEEPEST_RAD = math.radians(6)  # of the plane waves
GUARD_WAVELENGTHS = 6  # The record extends this far beyond the paths of the image's echoes.


@dataclass(frozen=True)
class Probe:
    """A flat array that is centred on x = 0. It sends steered plane waves, or a diverging wave from each part."""

    elements: int
    pitch_m: float
    centre_hz: float
    scale: float  # A phantom's lengths are multiplied by this, so that it fits the array's field of view.
    has_plane_waves: bool
    transmits: int = 4

    @property
    def sampling_hz(self) -> float:
        """The sampling rate of the RF."""
        return SAMPLES_PER_PERIOD * self.centre_hz

    @property
    def element_x_m(self) -> NDArray[np.float64]:
        """The lateral position of each element."""
        return (np.arange(self.elements) - (self.elements - 1) / 2) * self.pitch_m

    @property
    def angles_rad(self) -> NDArray[np.float64]:
        """The angle of each plane wave, positive towards +x."""
        return np.linspace(-STEEPEST_RAD, STEEPEST_RAD, self.transmits)

    @property
    def delays_s(self) -> NDArray[np.float64]:
        """The (transmit, element) delays from the first firing, with NaN where an element does not fire."""
        x_m = self.element_x_m
        if self.has_plane_waves:
            paths_m = np.outer(np.sin(self.angles_rad), x_m)
        else:
            paths_m = np.full((self.transmits, self.elements), np.nan)
            for path_m, group in zip(paths_m, np.array_split(np.arange(self.elements), self.transmits), strict=True):
                path_m[group] = np.hypot(x_m[group] - x_m[group].mean(), SOURCE_Z_M)
        return (paths_m - np.nanmin(paths_m, 1, keepdims=True)) / SPEED_M_S

    @property
    def record(self) -> range:
        """The numbers of the samples that are kept, counted from the first firing. They hold the image's echoes."""
        corner_m = self.in_metres(np.array(WIDTH_MM / 2 + 1j * (TOP_MM + WIDTH_MM)))
        first_s = 2 * TOP_MM * self.scale / 1e3 / SPEED_M_S
        last_s = 2 * abs(corner_m - self.element_x_m[0]) / SPEED_M_S
        guard = GUARD_WAVELENGTHS * SAMPLES_PER_PERIOD
        return range(int(first_s * self.sampling_hz) - guard, int(last_s * self.sampling_hz) + guard)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of a frame of RF: (transmit, sample, element)."""
        return self.transmits, len(self.record), self.elements

    def in_metres(self, at: Points) -> Points:
        """Convert a phantom's coordinates to positions under this array, in m."""
        return at * self.scale / 1e3


PROBES = {
    "phased": Probe(64, 0.32e-3, 2.5e6, scale=1, has_plane_waves=False),  # the paper's P4-2
    "linear": Probe(128, 0.3e-3, 5e6, scale=0.5, has_plane_waves=True),
}
