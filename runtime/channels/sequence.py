"""The pulse sequence: everything about an acquisition that a beamformer must know."""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Vector = tuple[float, ...]
SAME_WITHIN = 0.01  # Two sequences are the same if their times and positions agree to this many periods or wavelengths.


class PulseSequence(msgspec.Struct, frozen=True, cache_hash=True):
    """The array, the transmits and the sampling of one frame. x runs along the array, and z into the tissue.

    All times of one transmit are on one clock, whose origin is free.
    """

    element_x_m: Vector
    element_z_m: Vector
    tx_delays_s: tuple[tuple[float | None, ...], ...]  # (transmit, element); None where an element does not fire
    start_times_s: Vector  # of each transmit's first sample
    samples: int  # per transmit and element
    sampling_hz: float
    centre_hz: float
    sound_speed_m_s: float
    demodulation_hz: float | None = None  # None for RF
    unused_elements: tuple[int, ...] = ()  # those that never receive, by design

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of a frame: (transmit, sample, element)."""
        return len(self.tx_delays_s), self.samples, len(self.element_x_m)

    @property
    def is_iq(self) -> bool:
        """Whether the samples are complex IQ, and not real RF."""
        return self.demodulation_hz is not None

    @property
    def wavelength_m(self) -> float:
        """The wavelength at the centre frequency."""
        return self.sound_speed_m_s / self.centre_hz

    @property
    def delays_s(self) -> NDArray[np.float64]:
        """The (transmit, element) delays, with NaN where an element does not fire."""
        return np.array(self.tx_delays_s, float)

    @property
    def positions_m(self) -> NDArray[np.float64]:
        """The (element, 2) positions, as x and z."""
        return np.stack([self.element_x_m, self.element_z_m], 1)

    @property
    def normals(self) -> NDArray[np.float64]:
        """The (element, 2) unit vectors along which the elements face, as x and z."""
        along = np.gradient(self.positions_m, axis=0, edge_order=2)
        along *= np.sign(along[:, :1]) / np.linalg.norm(along, axis=1, keepdims=True)
        return np.stack([-along[:, 1], along[:, 0]], 1)

    @property
    def spacings_m(self) -> NDArray[np.float64]:
        """The distance from each element to the next."""
        return np.linalg.norm(np.diff(self.positions_m, axis=0), axis=1)

    @property
    def pitch_m(self) -> float:
        """The usual distance between neighbouring elements."""
        return float(np.median(self.spacings_m))

    @property
    def depths_m(self) -> tuple[float, float]:
        """The depths under the array whose echoes the first and the last samples hold, on average."""
        first_s = float(np.mean(self.start_times_s - np.nanmean(self.delays_s, 1)))
        return first_s * self.sound_speed_m_s / 2, (
            first_s + self.samples / self.sampling_hz
        ) * self.sound_speed_m_s / 2

    def difference_from(self, other: "PulseSequence") -> str | None:
        """Return the first thing in which two acquisitions differ, or None. The assumed speed of sound may differ."""
        if (self.shape, self.is_iq) != (other.shape, other.is_iq):
            return f"its shape and type, {self.describe_frame()} and not {other.describe_frame()}"
        periods = self.samples / self.sampling_hz * self.centre_hz
        pairs: dict[str, tuple[Any, Any, float]] = {
            "sampling_hz": (self.sampling_hz, other.sampling_hz, self.sampling_hz / periods),
            "centre_hz": (self.centre_hz, other.centre_hz, self.centre_hz / periods),
            "demodulation_hz": (self.demodulation_hz or 0, other.demodulation_hz or 0, self.centre_hz / periods),
            "element positions": (self.positions_m, other.positions_m, self.wavelength_m),
            "transmit delays or start times": (self._firings_s(), other._firings_s(), 1 / self.centre_hz),
        }
        for name, (own, others, unit) in pairs.items():
            if not np.allclose(own, others, 0, SAME_WITHIN * unit, equal_nan=True):
                return f"its {name}"
        return None

    def describe_frame(self) -> str:
        """Return a frame's type and shape as text, such as `RF of (7, 1536, 128)`."""
        return f"{'IQ' if self.is_iq else 'RF'} of {self.shape}"

    def _firings_s(self) -> NDArray[np.float64]:
        return self.delays_s - np.array(self.start_times_s)[:, None]


def passband_hz(sequence: PulseSequence, half_width: float) -> tuple[float, float]:
    """Return the band within `half_width` x centre_hz of the centre frequency that the samples hold unambiguously.

    Real samples hold one Nyquist zone, which is the one with the centre frequency, so RF may be band-pass sampled.
    """
    centre_hz, sampling_hz = sequence.centre_hz, sequence.sampling_hz
    if sequence.demodulation_hz is None:
        low_hz = math.floor(2 * centre_hz / sampling_hz) * sampling_hz / 2
        high_hz = low_hz + sampling_hz / 2
    else:
        is_near = abs(sequence.demodulation_hz - centre_hz) < sampling_hz / 4
        low_hz = (sequence.demodulation_hz if is_near else centre_hz) - sampling_hz / 2
        high_hz = low_hz + sampling_hz
    return max(low_hz, centre_hz * (1 - half_width)), min(high_hz, centre_hz * (1 + half_width))
