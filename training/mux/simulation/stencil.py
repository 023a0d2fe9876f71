"""Numba kernels that step the two-dimensional scalar wave equation through one shot.

Fields are flat arrays of rows, because LLVM vectorises only a flat loop with unsigned indices. The borders are a
convolutional perfectly matched layer (Pasalic and McGarry, SEG 2010), added to the plain step as a correction. The end
of one row adjoins the start of the next, so one strip of 2 x BORDER cells holds both rows' side layers.
"""

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

RADIUS = 3  # cells
BORDER = 16  # cells on each side of the map; also the length of the widest SIMD vector
STRIP_PITCH = 3 * BORDER  # Zeros between two rows of the strip's memory keep one side from leaking into the other.
STEPS_PER_SWEEP = 8
TILE_ROWS = 16  # A tile stays in the CPU's cache for all the steps of a sweep.
QUIET = np.float32(1e-18)  # Fields start at this value, as from zero a wavefront would create slow subnormal numbers.


def _fit_second_derivative(highest_wavenumber: float = 1.35) -> Floats:
    """Return the weights of the neighbours at 1 to RADIUS cells that give the least error in phase speed.

    Up to `highest_wavenumber`, in radians per cell, these seven points are as accurate as Taylor's nine.
    """
    wavenumber = np.linspace(0.05, highest_wavenumber, 200)[:, None]
    response = (2 - 2 * np.cos(wavenumber * np.arange(1, RADIUS + 1))) / wavenumber**2
    return np.linalg.lstsq(response, np.ones(len(wavenumber)), rcond=None)[0].astype(np.float32)


NEAR, MIDDLE, FAR = _fit_second_derivative()
CENTRE = np.float32(-2) * (NEAR + MIDDLE + FAR)
STABLE_COURANT = float(np.sqrt(0.5 / (NEAR + FAR)))  # speed x step / cell
HALF, THREE_HALVES = np.float32(9 / 8), np.float32(-1 / 24)  # the first derivative, midway between two cells

U = np.uint64
kernel = numba.njit(fastmath=True, error_model="numpy", cache=True, nogil=True)
inlined = numba.njit(fastmath=True, error_model="numpy", inline="always")


@kernel
def _step(field: Floats, now: Floats, courant2: Floats, width: int, first: int, last: int) -> None:
    """Advance rows `first` to `last`. `field` holds the step before `now`, and is overwritten with the step after."""
    x1, x2, x3, z1, z2, z3 = U(1), U(2), U(3), U(width), U(2 * width), U(3 * width)
    for k in range(U(first * width), U(last * width)):
        laplacian = (
            (CENTRE + CENTRE) * now[k]
            + NEAR * (now[k - x1] + now[k + x1] + now[k - z1] + now[k + z1])
            + MIDDLE * (now[k - x2] + now[k + x2] + now[k - z2] + now[k + z2])
            + FAR * (now[k - x3] + now[k + x3] + now[k - z3] + now[k + z3])
        )
        field[k] = now[k] + now[k] - field[k] + courant2[k] * laplacian


@inlined
def _slope(values: Floats, k: U, apart: U) -> np.float32:
    """Return the first derivative midway between cell `k` and the next along an axis."""
    return HALF * (values[k + apart] - values[k]) + THREE_HALVES * (values[k + apart + apart] - values[k - apart])


@inlined
def _curvature(values: Floats, k: U, apart: U) -> np.float32:
    twice, thrice = apart + apart, apart + apart + apart
    return (
        CENTRE * values[k]
        + NEAR * (values[k - apart] + values[k + apart])
        + MIDDLE * (values[k - twice] + values[k + twice])
        + FAR * (values[k - thrice] + values[k + thrice])
    )


@kernel
def _absorb_sideways(
    field: Floats, now: Floats, courant2: Floats, memory: Floats, layer: Floats, width: int, first: int, last: int
) -> None:
    """Correct the strip around the start of each row. `memory` is (2, row x strip), and `layer` (4, strip)."""
    psi, zeta = memory[0], memory[1]
    strip = 2 * BORDER
    decay_between, gain_between, decay, gain = layer[0], layer[1], layer[2], layer[3]
    for row in range(first, last):
        cell, memory_start = U(row * width - BORDER), U(row * STRIP_PITCH)
        for n in range(U(strip)):
            psi[memory_start + n] = decay_between[n] * psi[memory_start + n] + gain_between[n] * _slope(
                now, cell + n, U(1)
            )
    for row in range(first, last):
        cell, memory_start = U(row * width - BORDER), U(row * STRIP_PITCH)
        for n in range(U(strip)):
            stretch = _slope(psi, memory_start + n - U(1), U(1))
            new_zeta = decay[n] * zeta[memory_start + n] + gain[n] * (_curvature(now, cell + n, U(1)) + stretch)
            zeta[memory_start + n] = new_zeta
            field[cell + n] += courant2[cell + n] * (stretch + new_zeta)


@kernel
def _absorb_lengthways(
    field: Floats, now: Floats, courant2: Floats, memory: Floats, layer: Floats, width: int, first: int, last: int
) -> None:
    """Correct the rows that lie in or beside the absorbing layers behind the probes. `layer` is (4, row)."""
    psi, zeta = memory[0], memory[1]
    for row in range(first + 1, last + 1):
        decay, gain = layer[0, row], layer[1, row]
        if gain:
            for k in range(U(row * width), U((row + 1) * width)):
                psi[k] = decay * psi[k] + gain * _slope(now, U(k), U(width))
    for row in range(first, last):
        decay, gain = layer[2, row], layer[3, row]
        if layer[1, row - 2] or layer[1, row + 1]:
            for k in range(U(row * width), U((row + 1) * width)):
                stretch = _slope(psi, k - U(width), U(width))
                new_zeta = decay * zeta[k] + gain * (_curvature(now, U(k), U(width)) + stretch)
                zeta[k] = new_zeta
                field[k] += courant2[k] * (stretch + new_zeta)


@kernel
def propagate(
    scratch: Floats,
    courant2: Floats,
    layers: tuple[Floats, Floats],
    source: Floats,
    pulse: Floats,
    active_rows: NDArray[np.int64],
    stride: int,
    records: Floats,
) -> None:
    """Fire one source, and write the field along both probes into `records`, (probe, step // stride, column).

    `scratch` is (6, cell), and `courant2` (cell,). `layers` are the absorber's coefficients for the rows and for the
    side strip. `source` is (column,), on the map's first row, and `pulse` is (step,). Only the rows in each step's
    range of `active_rows`, (step, 2), advance.
    """
    width = len(source)
    lag = RADIUS + 1  # The side strip reaches back into the row before.
    probe_rows = BORDER, len(courant2) // width - BORDER - 1
    scratch[:2], scratch[2:], records[:] = QUIET, 0, 0
    lengthways, sideways = scratch[2:4], scratch[4:]
    for start in range(0, len(pulse), STEPS_PER_SWEEP):
        stop = min(start + STEPS_PER_SWEEP, len(pulse))
        for tile in range(active_rows[start, 0], active_rows[start:stop, 1].max() + lag * STEPS_PER_SWEEP, TILE_ROWS):
            for step in range(start, stop):
                # Each step lags the one before, so the rows that it reads are ready.
                top = tile - lag * (step - start)
                first, last = max(top, active_rows[step, 0]), min(top + TILE_ROWS, active_rows[step, 1])
                if first >= last:
                    continue
                field, now = scratch[(step + 1) % 2], scratch[step % 2]
                _step(field, now, courant2, width, first, last)
                _absorb_sideways(field, now, courant2, sideways, layers[1], width, first, last)
                if first < 2 * BORDER or last > probe_rows[1] - BORDER:
                    _absorb_lengthways(field, now, courant2, lengthways, layers[0], width, first, last)
                for probe in range(2):
                    if not first <= probe_rows[probe] < last:
                        continue
                    cell = U(probe_rows[probe] * width)
                    if probe == 0:
                        for column in range(U(width)):
                            field[cell + column] += pulse[step] * source[column]
                    if step % stride == 0:
                        record = records[probe, step // stride]
                        for column in range(U(width)):
                            record[column] = now[cell + column]
