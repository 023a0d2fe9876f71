"""The tables of a beamformer, which are computed once and serve both the CPU kernel and the ONNX graph.

Lengths are in wavelengths, and times in periods, of the centre frequency. Time 0 is each transmit's first sample.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels import kernels
from usct_edge.runtime.channels.beamforming import Beamforming
from usct_edge.runtime.channels.formulas import TAPER
from usct_edge.runtime.channels.lanes import WIDTH
from usct_edge.runtime.channels.sequence import PulseSequence, passband_hz

MIN_RATE = 2.0  # baseband samples per period; the baseband is interpolated linearly
FINEST_ROW_STEP, COARSEST_ROW_STEP = 0.05, 4.0  # The baseband's rate follows the rows' step within this range.
HALF_BAND = 0.62  # The demodulator passes half the amplitude at this share of the centre frequency on each side.
FILTER_CROSSINGS = 4.2  # the zero crossings of its sinc on each side
KAISER_BETA = 4.0
WIDEST_OPENING = 4.0  # An element hears nothing beyond the angle with this tangent.
MARGIN_PITCHES = 2  # the receive aperture's half-width at the array itself


class Delays(NamedTuple):
    """One beamformer's tables. The rows are in ascending order, and are extended to a multiple of WIDTH."""

    pixels: NDArray[np.float32]  # (3, row, column): x, z, and the time whose carrier phase the image leaves out
    arrivals: NDArray[np.float32]  # (transmit, row, column): when each transmit reaches each pixel
    elements: NDArray[np.float32]  # (element, 4): x, z, and the normal's x and z
    opening: float  # as `receive_weight` takes them
    margin: float
    phases: int  # baseband samples for each row step
    rate: float  # baseband samples per period
    first_time: float  # of the first baseband sample
    starts: NDArray[np.int64]  # (baseband sample,): the first channel sample that each one is made from
    taps: NDArray[np.complex64]  # (baseband sample, tap): the weights of the channel samples from there on


def delays_of(beamforming: Beamforming) -> Delays:
    """Compute the tables. The mean of the sub-apertures is the mean over transmits of the sum over elements."""
    sequence = beamforming.sequence
    wavelength_m = sequence.wavelength_m
    rows_m = np.sort(beamforming.grid.rows_m)
    row_step = float(
        np.clip(np.ptp(rows_m) / max(1, len(rows_m) - 1) / wavelength_m, FINEST_ROW_STEP, COARSEST_ROW_STEP)
    )
    rows_m = np.append(rows_m, rows_m[-1] + row_step * wavelength_m * (1 + np.arange(-len(rows_m) % WIDTH)))
    x_m, z_m = replace(beamforming.grid, rows_m=tuple(rows_m)).positions_m()
    pixels = (np.stack([x_m, z_m, np.broadcast_to(2 * rows_m[:, None], x_m.shape)]) / wavelength_m).astype(np.float32)
    elements = np.hstack([sequence.positions_m / wavelength_m, sequence.normals]).astype(np.float32)

    arrivals = np.empty((sequence.shape[0], *x_m.shape), np.float32)
    firings = (sequence.delays_s - np.array(sequence.start_times_s)[:, None]) * sequence.centre_hz
    for firing, arrival in zip(firings.astype(np.float32), arrivals, strict=True):
        fires = ~np.isnan(firing)
        kernels.first_arrivals(pixels[0].ravel(), pixels[1].ravel(), elements[fires], firing[fires], arrival.ravel())

    phases = math.ceil(2 * row_step * MIN_RATE - 1e-3)
    rate = phases / (2 * row_step)
    first_time, last_time = _times_in_use(pixels, arrivals, elements, sequence)
    count = WIDTH * phases * max(1, math.ceil(((last_time - first_time) * rate + 2) / (WIDTH * phases)))
    starts, taps = _demodulator(sequence, first_time + np.arange(count) / rate, rate)
    taps *= beamforming.apertures / sequence.shape[0]
    # The F-number is that of the points where the weight is one half.
    opening = min(WIDEST_OPENING, 1 / (max(beamforming.f_number, 1e-3) * (2 - TAPER)))
    margin = MARGIN_PITCHES * sequence.pitch_m / wavelength_m
    return Delays(pixels, arrivals, elements, opening, margin, phases, rate, first_time, starts, taps)


def _times_in_use(
    pixels: NDArray[np.float32], arrivals: NDArray[np.float32], elements: NDArray[np.float32], sequence: PulseSequence
) -> tuple[float, float]:
    """Return bounds on the recorded times that any pixel reads."""
    nearest = np.empty_like(pixels[0])
    kernels.first_arrivals(
        pixels[0].ravel(), pixels[1].ravel(), elements, np.zeros_like(elements[:, 0]), nearest.ravel()
    )
    span = float(np.hypot(*np.ptp(elements[:, :2], axis=0)))
    last_sample = (sequence.samples - 1) * sequence.centre_hz / sequence.sampling_hz
    earliest, latest = float((arrivals.min(0) + nearest).min()), float((arrivals.max(0) + nearest).max()) + span
    return max(0.0, math.floor(earliest)), min(last_sample, latest)


def _demodulator(
    sequence: PulseSequence, times: NDArray[np.float64], rate: float
) -> tuple[NDArray[np.int64], NDArray[np.complex64]]:
    """Return the `starts` and `taps` that give the baseband at `times`, which are 1 / `rate` apart.

    Each row of taps is a windowed-sinc band-pass filter, evaluated at that time, and then the mixing down.
    """
    low, high = (edge_hz / sequence.centre_hz for edge_hz in passband_hz(sequence, HALF_BAND))
    interval = sequence.centre_hz / sequence.sampling_hz
    half_length = FILTER_CROSSINGS / (high - low)
    count = kernels.TAPS_AT_ONCE * min(
        math.ceil(2 * half_length / interval / kernels.TAPS_AT_ONCE), sequence.samples // kernels.TAPS_AT_ONCE
    )
    starts = np.ceil((times - half_length) / interval).clip(0, sequence.samples - count).astype(np.int64)
    sample_times = (starts[:, None] + np.arange(count)) * interval
    lags = times[:, None] - sample_times

    def band_pass(lags: NDArray[np.float64]) -> NDArray[np.complex128]:
        return (high - low) * np.sinc((high - low) * lags) * np.exp(2j * np.pi * ((low + high) / 2 - 1) * lags)

    table = np.linspace(-1, 1, 257)
    window = np.interp(lags / half_length, table, np.kaiser(len(table), KAISER_BETA), 0, 0)
    # Linear interpolation dims the band's edges like a filter of [1, 10, 1] / 12, so that filter's inverse is included.
    taps = (14 * band_pass(lags) - band_pass(lags - 1 / rate) - band_pass(lags + 1 / rate)) / 12 * window * interval
    taps *= np.exp(2j * np.pi * ((sequence.demodulation_hz or 0) / sequence.centre_hz - 1) * sample_times)
    if not sequence.is_iq:  # The analytic signal has twice the positive frequencies, and no ADC offset.
        taps = 2 * (taps - window * taps.sum(1, keepdims=True) / window.sum(1, keepdims=True).clip(1e-9))
    return starts, taps.astype(np.complex64)
