"""The fast solver for training data. It gives low-band waveforms from a grid of about four cells per wavelength.

It uses leapfrog time stepping with the largest stable step. The resulting time dispersion is a known warp of frequency,
which is applied to the pulse and removed from the records (Koene et al., Geophys. J. Int. 213:169, 2018).
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.simulation import stencil
from usct_edge.training.mux.simulation.grids import FAST_BAND, band_limit, cells_per_pixel, pulse_taper
from usct_edge.training.mux.simulation.stencil import BORDER, Floats

BAND_EDGE = 1.6  # The pulse has no energy above this multiple of its centre frequency.
LEAD_PERIODS = 5  # A band-limited pulse starts before time zero, and its record fades out after the last sample.
FRONT_CELLS = 12  # A wave's numerical front runs this far ahead of its true one.
THICKEST = BORDER - stencil.RADIUS - 1  # the largest thickness of the absorber, in cells
INTERPOLATION_CELLS = 5  # half the width of the windowed sinc that places an element between cells


@dataclass(frozen=True)
class Absorber:
    """A perfectly matched layer around the map, with a rigid wall behind it."""

    cells: int = 8  # at most THICKEST
    reflection: float = 1e-3  # in theory, at normal incidence
    tuning: float = 1.0  # It absorbs less below about a fifth of this multiple of the pulse's frequency.

    @classmethod
    def drawn(cls, rng: np.random.Generator) -> "Absorber":
        """Draw a random absorber, so that a model cannot rely on one solver's boundary reflections."""
        return cls(int(rng.integers(7, THICKEST + 1)), 10 ** rng.uniform(-5, -2.7), float(rng.triangular(0.1, 0.8, 3)))

    def coefficients(self, depth: NDArray[np.float64], courant: float, periods_per_step: float) -> Floats:
        """Return the decay and the gain of the layer's memory variables, (2, cell), at each `depth` in cells."""
        share = (depth / self.cells).clip(0, 1)
        damping = -1.5 * courant * math.log(self.reflection) / self.cells * share**2
        shift = math.pi * self.tuning * periods_per_step * (1 - share)
        decay = np.exp(-damping - shift)
        gain = damping / (damping + shift) * (decay - 1) * (depth <= self.cells + 1)
        return np.array([decay, gain], np.float32)


@dataclass(frozen=True)
class Clock:
    """The solver's time axis. Step 0 is LEAD_PERIODS before the shot, and every `stride`th step is recorded."""

    geometry: Geometry
    step_us: float

    @property
    def lead_us(self) -> float:
        """The time from step 0 to the shot."""
        return LEAD_PERIODS / self.geometry.pulse_mhz

    @property
    def stride(self) -> int:
        """The number of steps between two recorded samples."""
        return max(1, int(0.42 / (BAND_EDGE * self.geometry.pulse_mhz * self.step_us)))

    def steps_until(self, time_us: float) -> int:
        """Return the number of steps that a record needs if its last sample is at `time_us`."""
        return self.stride * math.ceil((time_us + 2 * self.lead_us) / (self.step_us * self.stride))

    def spectrum(self, span_us: float) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
        """Return the solver's frequencies for a signal of this length, the true ones, and the spacing, in MHz."""
        spacing = 1 / (1.25 * span_us)
        stepped = np.arange(spacing / 2, 1.1 * BAND_EDGE * self.geometry.pulse_mhz, spacing)
        return stepped, np.sin(np.pi * stepped * self.step_us) / (np.pi * self.step_us), spacing


def simulate(sos: Floats, geometry: Geometry, absorber: Absorber | None = None, basis: Floats | None = None) -> Floats:
    """Turn a (rows, columns) map in m/s into a (path, source, time, receiver) frame.

    With a `basis` of (coefficient, time), each trace comes as its coefficients, which is cheaper.
    """
    absorber = absorber or Absorber()
    cells = cells_per_pixel(geometry)
    cell_mm = geometry.pixel_mm / cells
    speed = band_limit(torch.from_numpy(sos), cells).numpy() * 1e-3  # mm/us
    # The speed is rounded up so that a few time steps serve all maps, and their tables can be cached.
    fastest = 1.04 ** math.ceil(math.log(float(speed.max()) * 1.005, 1.04))
    clock = Clock(geometry, min(stencil.STABLE_COURANT * cell_mm / fastest, 0.13 / geometry.pulse_mhz))

    rows, columns = speed.shape
    height, width = rows + 2 * BORDER, BORDER * math.ceil((columns - 1) / BORDER + 2)
    speed = np.pad(speed, ((BORDER, BORDER), (BORDER, width - columns - BORDER)), "edge")

    def depth(cell: NDArray[np.float64], size: int) -> NDArray[np.float64]:
        return np.maximum(BORDER - cell, cell - (size - BORDER))

    def layer(cells: NDArray[np.float64], size: int) -> Floats:
        per_step = float(speed.max()) * clock.step_us / cell_mm, geometry.pulse_mhz * clock.step_us
        return np.vstack([absorber.coefficients(depth(cells + shift, size), *per_step) for shift in (0.5, 0)])

    down, across = np.arange(height, dtype=float), np.arange(width, dtype=float)
    layers = layer(down, height - 1), layer(np.r_[across[-BORDER:], across[:BORDER]], width)
    in_walls = np.outer(depth(down, height - 1) <= absorber.cells, depth(across, width) <= absorber.cells)
    sources, receivers = (
        _sinc_weights(x_mm / cell_mm + BORDER, width) for x_mm in (geometry.source_x_mm, geometry.receiver_x_mm)
    )
    probe_rows = BORDER, BORDER + rows - 1
    scratch, (courant2,) = np.split(_aligned((7, height * width)), [6])

    paths, _, samples, _ = geometry.frame_shape
    frame = np.empty((paths, len(sources), samples if basis is None else len(basis), len(receivers)), np.float32)
    for probe, name in enumerate(geometry.probes):
        medium = speed if name == geometry.top_probe else speed[::-1]
        courant2[:] = (in_walls * (medium * (clock.step_us / cell_mm)) ** 2).ravel()
        fired_paths = geometry.echo_paths[probe], geometry.through_paths[probe]
        starts_us = [geometry.paths[path].start_us for path in fired_paths]
        last_steps = [clock.steps_until(start_us + geometry.duration_us) for start_us in starts_us]
        active_rows = _active_rows(cell_mm / medium.max(1) / clock.step_us, probe_rows, last_steps)
        pulse = _pulse(clock, max(last_steps))
        strengths = sources * courant2.reshape(height, width)[probe_rows[0]]
        records = np.empty((len(sources), 2, len(pulse) // clock.stride, width), np.float32)
        for strength, record in zip(strengths, records, strict=True):
            stencil.propagate(scratch, courant2, layers, strength, pulse, active_rows, clock.stride, record)
        for side, path in enumerate(fired_paths):
            used, to_samples = _resampling(clock, starts_us[side])
            to_output = torch.from_numpy(to_samples if basis is None else basis @ to_samples)
            frame[path] = (to_output @ torch.from_numpy(records[:, side, used]) @ torch.from_numpy(receivers).T).numpy()
    return frame


def _aligned(shape: tuple[int, int]) -> Floats:
    """Return an uninitialised array that is aligned to a SIMD vector."""
    spare = np.empty(math.prod(shape) + BORDER, np.float32)
    first = -(spare.ctypes.data // spare.itemsize) % BORDER
    return spare[first : first + math.prod(shape)].reshape(shape)


def _sinc_weights(positions: NDArray[np.float64], width: int) -> Floats:
    """Return windowed-sinc weights (element, column) that sample or drive a row at `positions`, in cells."""
    apart = np.arange(width) - positions[:, None]
    window = np.i0(6.3 * np.sqrt(np.maximum(0, 1 - (apart / INTERPOLATION_CELLS) ** 2))) / np.i0(6.3)
    return (np.sinc(apart) * window * (abs(apart) < INTERPOLATION_CELLS)).astype(np.float32)


def _active_rows(steps_per_row: Floats, probe_rows: tuple[int, int], last_steps: list[int]) -> NDArray[np.int64]:
    """Return (step, 2): the range of rows that the wave has reached, and that can still reach a probe in time."""
    travel = np.cumsum(steps_per_row)
    step = np.arange(max(last_steps))
    own, far = (
        (np.searchsorted(travel, travel[row] - (last - step)), np.searchsorted(travel, travel[row] + (last - step)))
        for row, last in zip(probe_rows, last_steps, strict=True)
    )
    first = np.where(step < last_steps[0], np.minimum(own[0], far[0]), far[0])
    last = np.where(step < last_steps[1], np.maximum(own[1], far[1]), own[1])
    reached = np.searchsorted(travel, travel[probe_rows[0]] + step)
    ranges = np.stack([first - FRONT_CELLS, np.minimum(last, reached) + FRONT_CELLS], 1)
    return ranges.clip(stencil.RADIUS, len(travel) - stencil.RADIUS)


@lru_cache(maxsize=64)
def _pulse(clock: Clock, steps: int) -> Floats:
    """Return the band-limited Ricker pulse at each step, warped as the time step will warp it."""
    geometry = clock.geometry
    time_us = np.arange(steps) * clock.step_us
    end_us = 2 * (clock.lead_us + geometry.pulse_peak_us)
    stepped, true, spacing = clock.spectrum(4 * end_us)
    relative = true / geometry.pulse_mhz
    ricker = 2 / math.sqrt(math.pi) / geometry.pulse_mhz * relative**2 * np.exp(-(relative**2))
    phase = 2 * np.pi * (np.outer(time_us, stepped) - true * (geometry.pulse_peak_us + clock.lead_us))
    pulse = 2 * spacing * np.cos(phase) @ (ricker * pulse_taper(relative, FAST_BAND))
    return (pulse * (time_us < end_us)).astype(np.float32)


@lru_cache(maxsize=64)
def _resampling(clock: Clock, start_us: float) -> tuple[slice, Floats]:
    """Return the recorded steps that a path needs, and the (time, step) matrix that gives its unwarped samples."""
    geometry = clock.geometry
    interval_us = clock.step_us * clock.stride
    count = clock.steps_until(start_us + geometry.duration_us) // clock.stride
    used = slice(int(0.8 * start_us / interval_us), count)
    recorded_us = np.arange(count)[used] * interval_us
    wanted_us = clock.lead_us + start_us + np.arange(geometry.samples) / geometry.rate_mhz
    stepped, true, spacing = clock.spectrum(count * interval_us)
    fade = np.sin(np.pi / 2 * ((recorded_us[-1] - recorded_us) / clock.lead_us).clip(max=1)) ** 2
    analysis = np.exp(-2j * np.pi * np.outer(stepped, recorded_us)) * fade * interval_us
    # True frequencies lie closer together than the solver's, by the cosine. The band's top is rolled off smoothly.
    weights = 2 * spacing * np.cos(np.pi * stepped * clock.step_us) * pulse_taper(stepped / stepped[-1], 0.9) ** 0.5
    synthesis = np.exp(2j * np.pi * np.outer(wanted_us, true)) * weights
    return used, (synthesis @ analysis).real.astype(np.float32)
