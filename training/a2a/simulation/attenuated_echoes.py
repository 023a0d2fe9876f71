"""The RF of point scatterers in a medium whose attenuation is proportional to frequency.

The model is two-dimensional single scattering, with a Gaussian pulse and no dispersion. Each transmit is an ideal wave
front, with no edge waves. In a uniform medium, an echo's attenuation depends only on how long it has travelled. So the
echoes are first summed as impulses, and one matrix product then gives each travel time its own attenuated pulse.
"""

import math

import numpy as np
from numpy.typing import NDArray

from usct_edge.training.a2a.simulation.phantoms import Points
from usct_edge.training.a2a.simulation.probes import BANDWIDTH, KERF_M, SOURCE_Z_M, SPEED_M_S, Probe

OVERSAMPLING = 4  # The impulses are interpolated linearly onto this many times the sampling rate.
PADDING = 64  # This many samples are simulated on each side of the record, so that no pulse wraps around into it.
EDGE_WAVELENGTHS = 4  # A plane wave fades over about this distance at the edge of its beam.
SPECTRAL_SIGMA = BANDWIDTH / math.sqrt(8 * math.log(2))  # of the pulse's amplitude, as a share of the centre frequency


def attenuated_echoes(
    probe: Probe, at_m: Points, strength: NDArray[np.float64], attenuation_db_cm_mhz: float
) -> NDArray[np.float32]:
    """Return the RF, (transmit, sample, element), of scatterers at x + iz, before any time-gain compensation."""
    count = len(probe.record) + 2 * PADDING
    first_s = (probe.record.start - PADDING) / probe.sampling_hz
    travel_s = first_s + np.arange(count * OVERSAMPLING) / (OVERSAMPLING * probe.sampling_hz)
    impulses = _impulses(probe, at_m, strength, travel_s)

    frequencies_hz = np.fft.rfftfreq(count, 1 / probe.sampling_hz)
    pulse = np.exp(-0.5 * ((frequencies_hz / probe.centre_hz - 1) / SPECTRAL_SIGMA) ** 2)
    exponents = -_nepers_per_hz(attenuation_db_cm_mhz, travel_s) - 2j * np.pi * (travel_s - first_s)
    pulses = (pulse * np.exp(np.outer(exponents, frequencies_hz))).astype(np.complex64)
    spectra = (impulses @ pulses.view(np.float32)).view(np.complex64)
    departures = np.exp(-2j * np.pi * frequencies_hz * _departures_s(probe)[:, None, None])
    return np.fft.irfft(spectra * departures, count)[..., PADDING:-PADDING].swapaxes(1, 2).astype(np.float32, "C")


def time_gain(probe: Probe, attenuation_db_cm_mhz: float) -> NDArray[np.float32]:
    """Return the gain, (transmit, sample, 1), that restores an echo's amplitude. It cannot restore its band."""
    travel_s = np.array(probe.record) / probe.sampling_hz - _departures_s(probe)[:, None]
    loss = _nepers_per_hz(attenuation_db_cm_mhz, travel_s) * probe.centre_hz
    # A Gaussian pulse loses less than its centre frequency does, because its band moves down.
    return np.exp(loss - (loss * SPECTRAL_SIGMA) ** 2 / 2).astype(np.float32)[..., None]


def _nepers_per_hz(attenuation_db_cm_mhz: float, travel_s: NDArray[np.float64]) -> NDArray[np.float64]:
    return attenuation_db_cm_mhz * math.log(10) / 20 * (100 * SPEED_M_S * travel_s) / 1e6


def _departures_s(probe: Probe) -> NDArray[np.float64]:
    """Return when each transmit leaves the middle of its aperture. Travel times are counted from then."""
    return np.nanmean(probe.delays_s, 1) if probe.has_plane_waves else np.zeros(probe.transmits)


def _impulses(
    probe: Probe, at_m: Points, strength: NDArray[np.float64], travel_s: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Return the impulse response, (transmit, element, travel time), of the medium without its attenuation."""
    count = len(travel_s)
    waves = [_incident(probe, transmit, at_m) for transmit in range(probe.transmits)]
    impulses = np.empty((probe.transmits, probe.elements, count), np.float32)
    for element, x_m in enumerate(probe.element_x_m):
        back_m, response = _spreading(probe, at_m - x_m)
        for transmit, (there_m, amplitude) in enumerate(waves):
            # The echoes outside the simulated times collect at its ends, which are cut off.
            place = (((there_m + back_m) / SPEED_M_S - travel_s[0]) / (travel_s[1] - travel_s[0])).clip(-2, count) + 2
            before = place.astype(np.intp)
            echoes = strength * amplitude * response
            later = echoes * (place - before)
            summed = np.bincount(before, echoes - later, count + 4) + np.bincount(before + 1, later, count + 4)
            impulses[transmit, element] = summed[2:-2]
    return impulses


def _incident(probe: Probe, transmit: int, at_m: Points) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return how far a transmit's wave has travelled when it reaches each point, and its amplitude there."""
    fired_m = probe.element_x_m[~np.isnan(probe.delays_s[transmit])]
    if probe.has_plane_waves:
        angle = probe.angles_rad[transmit]
        inside_m = fired_m[-1] - abs(at_m.real - at_m.imag * np.tan(angle))
        amplitude = (1 + np.tanh(inside_m * probe.centre_hz / SPEED_M_S / EDGE_WAVELENGTHS)) / 2
        return at_m.real * np.sin(angle) + at_m.imag * np.cos(angle), amplitude
    source_m = fired_m.mean() + 1j * SOURCE_Z_M
    distance_m, amplitude = _spreading(probe, at_m - source_m)
    return distance_m - abs(fired_m - source_m).min(), amplitude


def _spreading(probe: Probe, offsets_m: Points) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the distances from an element, and its response there: cylindrical spreading times its directivity."""
    distance_m = np.hypot(offsets_m.real, offsets_m.imag)
    wavelength_m = SPEED_M_S / probe.centre_hz
    sine = (offsets_m.real / distance_m).astype(np.float32)
    directivity = np.sinc((probe.pitch_m - KERF_M) / wavelength_m * sine) * offsets_m.imag / distance_m
    return distance_m, directivity * np.sqrt(wavelength_m / distance_m)
