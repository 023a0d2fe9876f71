"""The delay-and-sum beamformer on a CPU."""

import threading
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels import kernels
from usct_edge.runtime.channels.beamforming import Beamforming
from usct_edge.runtime.channels.delays import delays_of
from usct_edge.runtime.channels.lanes import WIDTH
from usct_edge.runtime.core.threads import in_parallel
from usct_edge.runtime.readers.buffers import frame_buffer

CACHED_BEAMFORMERS = 4


class Beamformer:
    """A linear map from channel data to sub-aperture IQ. It checks nothing, and is thread-safe."""

    def __init__(self, beamforming: Beamforming) -> None:
        self.beamforming = beamforming
        delays = delays_of(beamforming)
        transmits, _, elements = beamforming.sequence.shape
        # An odd number of vectors spreads the channels over the cache's sets.
        length = WIDTH * ((len(delays.starts) // delays.phases + 2 * kernels.PADDING) // WIDTH | 1)
        self._baseband = np.zeros((elements, transmits, delays.phases, 2, length), np.float32)
        self._lock = threading.Lock()
        q_sign = 0.0
        if beamforming.sequence.is_iq:
            q_sign = -1.0 if beamforming.negate_q else 1.0
        self._demodulator = delays.starts, delays.taps[..., None].view(np.float32), q_sign, self._baseband
        pixels = _in_blocks(delays.pixels)
        settings = tuple(np.array([delays.rate, delays.first_time, delays.opening, delays.margin], np.float32))
        bounds = np.empty((pixels.shape[1], elements, pixels.shape[2], 2), np.float32)
        kernels.bound_echoes(pixels, delays.elements, delays.phases, settings, bounds)
        self._sum = partial(
            kernels.delay_and_sum,
            self._baseband,
            pixels,
            _in_blocks(delays.arrivals),
            delays.elements,
            bounds,
            settings,
            beamforming.first_apertures,
            beamforming.receive_groups,
        )

    def __call__(self, samples: NDArray[Any]) -> NDArray[np.complex64]:
        """Return baseband IQ, (N, H, W), for samples of (transmit, sample, element, RF or I and Q)."""
        sequence = self.beamforming.sequence
        transmits, count, elements = sequence.shape
        columns = 2 * elements if sequence.is_iq else elements
        flat = np.require(samples, np.float32, ["C", "A", "E"]).reshape(transmits, count, columns)
        flat.flags.writeable = False  # Numba would compile once for read-only input, and once more for the other kind.
        shape = self.beamforming.image_shape
        image = frame_buffer(8 * int(np.prod(shape))).view(np.complex64).reshape(shape)
        with self._lock:
            in_parallel(partial(kernels.demodulate, flat, *self._demodulator))
            in_parallel(partial(self._sum, image))
        rows_m = self.beamforming.grid.rows_m
        return image if rows_m[0] <= rows_m[-1] else image[:, ::-1].copy()


beamformer_for = lru_cache(CACHED_BEAMFORMERS)(Beamformer)


def _in_blocks(table: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rearrange (n, row, column) as (n, block of rows, column, WIDTH)."""
    return np.ascontiguousarray(table.reshape(len(table), -1, WIDTH, table.shape[2]).swapaxes(2, 3))
