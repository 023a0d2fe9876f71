"""Imperfections of a scanner that has no faults: attenuation, element mismatch and equalisation.

Traces are (path, source, time, receiver). They may also be coefficients on an orthonormal basis, which is cheaper.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.models.mux.geometry import TISSUE_M_S, Geometry

ATTENUATIONS = 0.15, 0.3, 0.45, 0.6, 0.8  # dB/cm/MHz
BANDWIDTHS = 0.55, 0.7, 0.9  # the elements' -6 dB bandwidth, as a fraction of the pulse's frequency
REGULARISATIONS = 0.003, 0.01, 0.03  # An equaliser stops inverting the response below this level.


@dataclass(frozen=True)
class Imperfections:
    """The imperfections of one scan. The defaults describe an ideal scanner."""

    attenuation_db_cm_mhz: float = 0.0
    gain_scatter_db: float = 0.0  # the standard deviation between elements
    delay_scatter_periods: float = 0.0
    equaliser: tuple[float, float] | None = None  # the elements' bandwidth, and the regularisation of its inverse
    equaliser_snr_db: float = 70.0  # of the frame, before it is equalised

    @classmethod
    def drawn(cls, rng: np.random.Generator) -> "Imperfections":
        """Draw random imperfections for augmentation. Each kind is present in only some draws."""
        attenuation = float(rng.choice(ATTENUATIONS)) if rng.random() < 0.3 else 0.0
        scatter = rng.uniform(0.2, 1.3) if rng.random() < 0.35 else 0.0
        equaliser = float(rng.choice(BANDWIDTHS)), float(rng.choice(REGULARISATIONS))
        return cls(
            attenuation, scatter, 0.05 * scatter, equaliser if rng.random() < 0.15 else None, rng.uniform(58, 78)
        )


class Scanner:
    """Applies imperfections to the traces of one geometry. `basis` is (coefficient, time), or None for samples."""

    def __init__(self, geometry: Geometry, device: torch.device, basis: NDArray[np.float32] | None = None) -> None:
        self.geometry = geometry
        self.device = device
        self.basis = basis
        self.frequency_mhz = np.fft.rfftfreq(2 * geometry.samples, 1 / geometry.rate_mhz)
        self._attenuation = cache(self._make_attenuation)
        self._equalisation = cache(self._make_equalisation)
        self._derivative = cache(lambda: self._filter(2j * np.pi * self.frequency_mhz / geometry.pulse_mhz))

    def __call__(self, traces: Tensor, imperfections: Imperfections, rng: np.random.Generator) -> Tensor:
        """Return the traces (path, source, time, receiver) with the imperfections applied."""
        if imperfections.gain_scatter_db or imperfections.delay_scatter_periods:
            gain = 10 ** (self._by_element(imperfections.gain_scatter_db, rng) / 20)
            delay = self._by_element(imperfections.delay_scatter_periods, rng)
            # The delay is a small fraction of a period, so a first-order approximation is enough.
            traces = (self._derivative() @ traces).mul_(-delay).add_(traces).mul_(gain)
        if imperfections.attenuation_db_cm_mhz:
            traces = self._attenuation(imperfections.attenuation_db_cm_mhz)[:, None] @ traces
        if imperfections.equaliser is not None:
            signal_filter, noise_filter = self._equalisation(*imperfections.equaliser)
            level = float(traces.norm()) / np.prod(self.geometry.frame_shape) ** 0.5
            generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**62)))
            noise = torch.randn(traces.shape, device=self.device, generator=generator)
            traces = (
                signal_filter @ traces + (noise_filter * level * 10 ** (-imperfections.equaliser_snr_db / 20)) @ noise
            )
        return traces

    def _by_element(self, deviation: float, rng: np.random.Generator) -> Tensor:
        """Return (path, source, 1, receiver): the sum of a random value for each trace's two elements."""
        _, sources, _, receivers = self.geometry.frame_shape
        firing, listening = rng.normal(0, deviation, (2, sources, 1, 1)), rng.normal(0, deviation, (2, 1, 1, receivers))
        return torch.tensor(np.float32(firing[self.geometry.fires] + listening[self.geometry.listens])).to(self.device)

    def _make_attenuation(self, db_cm_mhz: float) -> Tensor:
        """Return a filter for each path. A sample's loss in dB is proportional to frequency and time of flight."""
        geometry = self.geometry
        time_us = np.arange(geometry.samples) / geometry.rate_mhz - geometry.pulse_peak_us
        travelled_cm = [(time_us + path.start_us).clip(0) * TISSUE_M_S * 1e-4 for path in geometry.paths]
        losses_db = (db_cm_mhz * np.outer(distance, self.frequency_mhz) for distance in travelled_cm)
        return torch.stack([self._filter(10 ** (-loss / 20)) for loss in losses_db])

    def _make_equalisation(self, bandwidth: float, regularisation: float) -> tuple[Tensor, Tensor]:
        """Return the signal's filter and the noise's filter, for band-pass elements and their regularised inverse."""
        response = 0.5 ** ((self.frequency_mhz / self.geometry.pulse_mhz - 1) / (bandwidth / 2)) ** 2
        inverse = response / (response**2 + regularisation**2)
        # The response is cut off where the pulse ends, as a record's own edges would ring through a sharper filter.
        kept = np.where(self.frequency_mhz < self.geometry.pulse_mhz, inverse * response, 1)
        return self._filter(kept), self._filter(inverse)

    def _filter(self, response: NDArray[np.float64] | NDArray[np.complex128]) -> Tensor:
        """Return the matrix of a frequency response, which is (frequency,) or differs by output (time, frequency)."""
        samples = self.geometry.samples
        impulse = np.broadcast_to(np.fft.irfft(response), (samples, 2 * samples))
        lags = (np.arange(samples)[:, None] - np.arange(samples)) % (2 * samples)
        matrix = np.take_along_axis(impulse, lags, 1).astype(np.float32)
        return torch.from_numpy(matrix if self.basis is None else self.basis @ matrix @ self.basis.T).to(self.device)
