"""The beamformer as ONNX operators that TensorRT has. It uses the same tables and formulas as the CPU's kernels."""

import numpy as np
from numpy.typing import NDArray

from usct_edge.export.a2a.tensors import Tensor
from usct_edge.runtime.channels.beamforming import Beamforming
from usct_edge.runtime.channels.delays import Delays, delays_of
from usct_edge.runtime.channels.formulas import distance, phasor, receive_weight
from usct_edge.runtime.channels.lanes import WIDTH


def beamformed(samples: Tensor, beamforming: Beamforming) -> Tensor:
    """Write the graph from (transmit, sample, element, RF or I and Q) to (N, H, W, 2) IQ, and return its output."""
    graph = samples.graph
    delays = delays_of(beamforming)
    transmits, _, elements = beamforming.sequence.shape
    baseband = _baseband(samples, beamforming, delays)

    rows = np.argsort(np.argsort(beamforming.grid.rows_m))
    x, z, carrier = delays.pixels[:, rows].reshape(3, -1)
    element_x, element_z, normal_x, normal_z = delays.elements.T[..., None]
    # A builder computes these (element, pixel) tables once, from constants that are far smaller.
    across, down = graph.constant(x) - element_x, graph.constant(z) - element_z
    weight = receive_weight(across, down, normal_x, normal_z, delays.opening, delays.margin)
    echo_time = distance(across, down)
    rotation = [(part * weight).reshape(elements, 1, 1, -1) for part in phasor(echo_time)]
    # GridSample takes (x, y), with x from -1 at the first sample to 1 at the last.
    scale = np.array([2 * delays.rate / (len(delays.starts) - 1), 0])
    echo_places = echo_time.reshape(elements, 1, -1, 1) * scale
    # Without a tie to the input, a builder would also store the sampling positions of every transmit.
    origin = samples.reshape(-1).take([0], 0) * 0 - np.array([1, 0]) - delays.first_time * scale

    groups = beamforming.receive_groups
    membership = np.arange(elements) % groups == np.arange(groups)[:, None]
    images: dict[int, Tensor] = {}
    for transmit, first in zip(range(transmits), beamforming.first_apertures.tolist(), strict=True):
        arrival = graph.constant(delays.arrivals[transmit, rows].ravel())
        places = echo_places + (arrival.reshape(-1, 1) * scale + origin)
        echoes = graph.add("GridSample", baseband.take(transmit, 0), places, align_corners=1, padding_mode="zeros")
        sums = [(membership @ (echoes * part).reshape(elements, -1)).reshape(groups, 2, -1) for part in rotation]
        received = _complex_sum(*sums)
        image = _complex_sum(*(received * part for part in phasor(arrival - carrier)))
        images[first] = images[first] + image if first in images else image
    return graph.add("Concat", *images.values(), axis=0).transpose(0, 2, 1).reshape(*beamforming.image_shape, 2)


def _complex_sum(first: Tensor, second: Tensor) -> Tensor:
    """Return `first` + j x `second`, where both are (group, I and Q, pixel)."""
    return first + second.take([1, 0], 1) * np.array([[-1], [1]])


def _baseband(samples: Tensor, beamforming: Beamforming, delays: Delays) -> Tensor:
    """Return the baseband as (transmit, element, I and Q, 1, sample), by one small matrix for each block of samples."""
    transmits, count, elements = beamforming.sequence.shape
    starts = delays.starts.reshape(-1, WIDTH)
    offsets = (starts - starts[:, :1])[..., None] + np.arange(delays.taps.shape[1])
    taps = np.zeros((len(starts), WIDTH, offsets.max() + 1), np.complex64)
    np.put_along_axis(taps, offsets, delays.taps.reshape(offsets.shape), 2)
    # A window may reach past the last sample, where its taps are zero.
    windows = (starts[:, :1] + np.arange(taps.shape[2])).clip(max=count - 1)
    by_part: NDArray[np.complex64] = taps[..., None]
    if beamforming.sequence.is_iq:
        by_part = by_part * np.array([1, -1j if beamforming.negate_q else 1j], np.complex64)
    matrices = np.stack([by_part.real, by_part.imag], 1).reshape(len(starts), 2 * WIDTH, -1)
    blocks = samples.transpose(0, 1, 3, 2).take(windows, 1).reshape(transmits, len(starts), -1, elements)
    baseband = (matrices[None] @ blocks).reshape(transmits, len(starts), 2, WIDTH, elements)
    return baseband.transpose(0, 4, 2, 1, 3).reshape(transmits, elements, 2, 1, -1)
