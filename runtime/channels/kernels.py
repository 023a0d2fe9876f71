"""The beamformer's Numba kernels. Lengths are in wavelengths, and times in periods, of the centre frequency.

A vector holds WIDTH consecutive rows of one image column. The baseband is sampled `phases` times for each row step, so
those rows need samples that lie almost exactly `phases` apart. It is stored by phase, which makes them contiguous, and
so the sum needs no gather. Each row is interpolated linearly at its own exact time, from as many such loads as the
rows' drift calls for: usually three.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.formulas import distance, phasor, receive_weight
from usct_edge.runtime.channels.lanes import WIDTH, filled, largest, load, smallest, store

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
# The baseband's samples per period, the time of its first sample, and the receive aperture's opening and margin.
Settings = tuple[np.float32, np.float32, np.float32, np.float32]
PADDING = 2 * WIDTH  # zeros at each end of the baseband, where a vector whose times were not recorded reads
TILE_COLUMNS = 16  # These columns read almost the same samples, which stay in the first-level cache meanwhile.
TAPS_AT_ONCE = 4
MIN_SPAN = 3  # This many samples surround the times of rows that drift by less than one sample.
U = np.uint64  # Numba tests every signed index for being negative, which prevents vectorisation.
COMPILATION: dict[str, Any] = {"fastmath": {"contract", "nnan", "nsz"}, "error_model": "numpy"}

inlined: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(forceinline=True, **COMPILATION)
_warn_once = cache(logging.getLogger(__name__).warning)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function when it is first called, and cache its code on disk if there is a folder for that."""
    try:
        return numba.njit(cache=True, nogil=True, **COMPILATION)(function)
    except RuntimeError:
        _warn_once("No folder can hold the compiled beamformer, so each start compiles it. Set NUMBA_CACHE_DIR.")
        return numba.njit(nogil=True, **COMPILATION)(function)


@kernel
def first_arrivals(x: Floats, z: Floats, elements: Floats, delays: Floats, arrivals: Floats) -> None:
    """Write when one transmit first reaches each pixel. `elements` is (firing element, 2), and the rest are vectors."""
    for start in range(0, len(x), WIDTH):
        across, down = load(x, start), load(z, start)
        earliest = filled(1e30)
        for n in range(len(delays)):
            earliest = np.minimum(earliest, distance(across - elements[n, 0], down - elements[n, 1]) + delays[n])
        store(arrivals, start, earliest)


@kernel
def demodulate(
    samples: Floats, starts: Integers, taps: Floats, q_sign: float, baseband: Floats, part: int, parts: int
) -> None:
    """Filter, mix down and resample the channels. The caller's threads each do one `part` of the work.

    `samples` is (transmit, sample, element), with I and Q interleaved along the last axis if `q_sign` is not 0.
    Output j is the sum over `taps[j]`, (tap, 2) complex, times the samples from `starts[j]`. It is written to
    `baseband`, (element, transmit, j % phases, I or Q, PADDING + j // phases), whose ends stay zero.
    """
    elements, transmits, phases = baseband.shape[:3]
    columns = U(samples.shape[2])
    sums = np.empty((WIDTH * phases, 2, samples.shape[2]), np.float32)
    blocks = len(starts) // len(sums)
    for task in range(transmits * blocks * part // parts, transmits * blocks * (part + 1) // parts):
        transmit, block = divmod(task, blocks)
        for n in range(len(sums)):
            output = block * len(sums) + n
            real, imaginary = sums[n, 0], sums[n, 1]
            for column in range(columns):
                real[column] = imaginary[column] = 0
            for tap in range(0, taps.shape[1], TAPS_AT_ONCE):
                x = samples[transmit, starts[output] + tap :]
                h = taps[output, tap:]
                r0, r1, r2, r3, i0, i1, i2, i3 = h[0, 0], h[1, 0], h[2, 0], h[3, 0], h[0, 1], h[1, 1], h[2, 1], h[3, 1]
                for column in range(columns):
                    x0, x1, x2, x3 = x[0, column], x[1, column], x[2, column], x[3, column]
                    real[column] = real[column] + r0 * x0 + r1 * x1 + r2 * x2 + r3 * x3
                    imaginary[column] = imaginary[column] + i0 * x0 + i1 * x1 + i2 * x2 + i3 * x3
        first = U(PADDING + block * WIDTH)
        sign = np.float32(q_sign)
        for element in range(U(elements)):
            for phase in range(phases):
                out = baseband[element, transmit, phase]
                for lane in range(U(WIDTH)):
                    at = U(lane * U(phases) + U(phase))
                    if q_sign:
                        i, q = element + element, element + element + U(1)
                        out[0, first + lane] = sums[at, 0, i] - sign * sums[at, 1, q]
                        out[1, first + lane] = sums[at, 1, i] + sign * sums[at, 0, q]
                    else:
                        out[0, first + lane] = sums[at, 0, element]
                        out[1, first + lane] = sums[at, 1, element]


@kernel
def bound_echoes(pixels: Floats, elements: Floats, phases: int, settings: Settings, bounds: Floats) -> None:
    """Write `bounds`, (block of rows, element, column, 2): the least place of a vector's echoes, and their spread.

    The spread is -1 where the element hears none of the vector's pixels. `delay_and_sum` describes the other arguments.
    """
    rate, _, opening, margin = settings
    half_steps = _half_steps(phases)
    blocks, _, columns, _ = bounds.shape
    for block in range(blocks):
        for element in range(len(elements)):
            for column in range(columns):
                echo_time, weight = _echo(
                    pixels, (block * columns + column) * WIDTH, elements, element, opening, margin
                )
                place = echo_time * rate + half_steps
                bounds[block, element, column, 0] = smallest(place)
                bounds[block, element, column, 1] = largest(place) - smallest(place) if largest(weight) else -1


@kernel
def delay_and_sum(
    baseband: Floats,
    pixels: Floats,
    arrivals: Floats,
    elements: Floats,
    bounds: Floats,
    settings: Settings,
    first_apertures: Integers,
    receive_groups: int,
    image: NDArray[np.complex64],
    part: int,
    parts: int,
) -> None:
    """Write the (N, H, W) `image`. The caller's threads each do one `part` of the work.

    `pixels` is (x, z or carrier time; block of rows; column; WIDTH). `arrivals` is (transmit, block, column, WIDTH).
    `elements` is (element, 4): the position and the normal.
    """
    rate, first_time, opening, margin = settings
    _, transmits, phases, _, length = baseband.shape
    apertures, rows, columns = image.shape
    plane = pixels[0].size
    # The vector whose place is j starts at `offsets[j]` within a channel's baseband.
    every_place = np.arange((length - WIDTH) * phases)
    offsets = every_place % phases * 2 * length + every_place // phases
    half_steps = _half_steps(phases)
    places = _vectors(TILE_COLUMNS * transmits)  # each transmit's share of the places
    sums = _vectors(TILE_COLUMNS * transmits * 2)
    tile = _vectors(apertures * TILE_COLUMNS * 2)
    lowest = np.empty((TILE_COLUMNS, transmits), np.float32)
    spreads = np.empty(TILE_COLUMNS, np.float32)
    tiles_across = (columns + TILE_COLUMNS - 1) // TILE_COLUMNS
    for task in range(part, pixels.shape[1] * tiles_across, parts):
        block, left = task // tiles_across, task % tiles_across * TILE_COLUMNS
        width = min(TILE_COLUMNS, columns - left)
        corner = (block * columns + left) * WIDTH
        spreads[:] = 0
        for column in range(width):
            for transmit in range(transmits):
                place = (load(arrivals, transmit * plane + corner + column * WIDTH) - first_time) * rate + half_steps
                store(places, (column * transmits + transmit) * WIDTH, place)
                lowest[column, transmit] = smallest(place)
                spreads[column] = max(spreads[column], largest(place) - lowest[column, transmit])
        tile[:] = 0
        for group in range(receive_groups):
            sums[:] = 0
            for element in range(group, len(elements), receive_groups):
                for column in range(width):
                    lowest_echo = bounds[U(block), U(element), U(left + column), 0]
                    spread = bounds[U(block), U(element), U(left + column), 1]
                    if spread < 0:
                        continue
                    echo_time, weight = _echo(pixels, corner + column * WIDTH, elements, element, opening, margin)
                    cosine, sine = phasor(echo_time)
                    cosine, sine = cosine * weight, sine * weight
                    echo_place = echo_time * rate + half_steps
                    span = min(int(spread + spreads[U(column)]) + MIN_SPAN, len(offsets))
                    last_start = np.float32(len(offsets) - span)
                    for transmit in range(transmits):
                        first = int(min(max(lowest[U(column), U(transmit)] + lowest_echo, np.float32(0)), last_start))
                        place = load(places, (column * transmits + transmit) * WIDTH) + echo_place
                        channel = (element * transmits + transmit) * phases * 2 * length
                        i, q = _interpolated(baseband, channel, length, offsets, first, span, place)
                        _add_rotated(sums, (column * transmits + transmit) * 2 * WIDTH, i, q, cosine, sine)
            for column in range(width):
                carrier = load(pixels, 2 * plane + corner + column * WIDTH)
                for transmit in range(transmits):
                    cosine, sine = phasor(load(arrivals, transmit * plane + corner + column * WIDTH) - carrier)
                    start = (column * transmits + transmit) * 2 * WIDTH
                    target = ((first_apertures[transmit] + group) * TILE_COLUMNS + column) * 2 * WIDTH
                    _add_rotated(tile, target, load(sums, start), load(sums, start + WIDTH), cosine, sine)
        for aperture in range(apertures):
            for lane in range(min(WIDTH, rows - block * WIDTH)):
                for column in range(width):
                    at = U((aperture * TILE_COLUMNS + column) * 2 * WIDTH + lane)
                    image[aperture, block * WIDTH + lane, left + column] = complex(tile[at], tile[at + U(WIDTH)])


@inlined
def _half_steps(phases: int) -> Any:
    """Return what the way there and the way back each add to a time in samples, to make it a place.

    A lane's place is the index of the first lane's sample, in the padded baseband, at which that lane reads its own.
    """
    return load(((PADDING - np.arange(WIDTH)) * phases / 2).astype(np.float32), 0)


@inlined
def _vectors(count: int) -> Floats:
    """Return flat memory for `count` vectors, each of which lies in one cache line."""
    memory = np.empty((count + 1) * WIDTH, np.float32)
    skipped = -np.int64(memory.ctypes.data) // 4 % WIDTH
    return memory[skipped : skipped + count * WIDTH]


@inlined
def _echo(pixels: Floats, start: int, elements: Floats, element: int, opening: Any, margin: Any) -> tuple[Any, Any]:
    """Return the time from a vector of pixels to an element, and that element's weight."""
    n = U(element)
    across = load(pixels, start) - elements[n, 0]
    down = load(pixels, start + pixels.size // 3) - elements[n, 1]
    return distance(across, down), receive_weight(across, down, elements[n, 2], elements[n, 3], opening, margin)


@inlined
def _interpolated(
    baseband: Floats, channel: int, length: int, offsets: Integers, first: int, span: int, place: Any
) -> tuple[Any, Any]:
    """Return a channel's I and Q at each lane's `place`, which lies among the `span` samples from `first`."""
    if span == MIN_SPAN:  # This usual case takes a third of the arithmetic for its shares.
        beyond = place - (first + 1)
        after = np.maximum(beyond, 0)
        before = after - beyond
        middle = 1 - after - before
        a, b, c = channel + offsets[U(first)], channel + offsets[U(first + 1)], channel + offsets[U(first + 2)]
        i = before * load(baseband, a) + middle * load(baseband, b) + after * load(baseband, c)
        q = (
            before * load(baseband, a + length)
            + middle * load(baseband, b + length)
            + after * load(baseband, c + length)
        )
    else:
        i = q = filled(0)
        beyond = place - first
        for n in range(first, first + span):
            share = np.maximum(1 - abs(beyond), 0)
            i = i + share * load(baseband, channel + offsets[U(n)])
            q = q + share * load(baseband, channel + offsets[U(n)] + length)
            beyond = beyond - 1
    return i, q


@inlined
def _add_rotated(target: Floats, start: int, i: Any, q: Any, cosine: Any, sine: Any) -> None:
    """Add (i + jq) x (cosine + j sine) to the two vectors, I and then Q, at `start` in `target`."""
    store(target, start, load(target, start) + i * cosine - q * sine)
    store(target, start + WIDTH, load(target, start + WIDTH) + i * sine + q * cosine)
