"""The checks on a frame of channel data, and the detection of its dead and noisy channels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from usct_edge.runtime.channels.beamforming import Channels
from usct_edge.runtime.channels.sequence import PulseSequence
from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.readers.buffers import frame_buffer

SAMPLE_AXES = "transmit, sample, element, part"
RINGING_WAVELENGTHS = 10  # Above this depth the transmit pulse rings, and may saturate a good channel.
BANDS = 8  # The channels are compared in this many bands of depth.
BAND_SAMPLES = 48  # About this many samples of each band and transmit are examined.
NEIGHBOURS = 5  # on each side
# A channel has failed if its power is this far from its neighbours' median in at least FAILED_BANDS bands.
DEAD_DB, NOISY_DB = -15.0, 10.0
FAILED_BANDS = 2
DEAD_GROUP_DB = -30.0  # A group of channels that is too wide for that test is compared with the whole array.
MAX_FAILED_SHARE = 0.5
MAX_CLIPPED_SHARE = 0.02  # A scanner's strongest echoes often saturate, and the image stays usable.
OFFSET_SIGMAS = 5  # An offset that all channels share must be this many standard errors.
OWN_OFFSET_SHARE = 0.25  # One channel's own offset must have this share of its echoes' power.
MIN_GAP_SAMPLES = 4
MIN_FILL = 0.5  # the share of non-zero samples beside a gap; faint integers are often zero by chance


@dataclass(frozen=True)
class ChannelHealth:
    """The channels that were left out of one frame, its silent transmits, and whether its Q was negated."""

    dead_channels: list[int]
    noisy_channels: list[int]
    dead_transmits: list[int]
    q_negated: bool
    elements: int

    def as_json(self) -> dict[str, Any]:
        """Return the entries that channel data adds to `health` in the frame's log line."""
        return {name: value for name, value in vars(self).items() if name != "elements"}


def screened(frame: Channels) -> tuple[NDArray[np.float32], ChannelHealth]:
    """Return a frame as (transmit, sample, element, part) with its failed channels zeroed, and its health.

    The last axis holds RF alone, or I and Q less their offsets.
    Raises FrameError if the frame cannot give a trustworthy image.
    """
    sequence = frame.beamforming.sequence
    samples = as_parts(frame, sequence)
    first_m, last_m = sequence.depths_m
    ringing_share = np.clip((RINGING_WAVELENGTHS * sequence.wavelength_m - first_m) / (last_m - first_m), 0, 0.5)
    echoes = samples[:, int(ringing_share * sequence.samples) :]
    _require_intact(samples, echoes)
    # An odd stride does not always meet the same phase of RF that is sampled four times a period.
    some = echoes[:, :: echoes.shape[1] // (BANDS * BAND_SAMPLES) | 1]
    some = some[:, : some.shape[1] // BANDS * BANDS]
    if not (peak := max(some.max(), -some.min())):
        raise FrameError(Code.SILENT, "The frame has no echoes.", "Check that the probe is connected and firing.")
    some = (some / peak).reshape(len(some), BANDS, -1, some[0, 0].size)
    if (share := np.count_nonzero(abs(some) >= 1 - 1e-4) / some.size) > MAX_CLIPPED_SHARE:
        problem = f"The frame is clipped: {share:.1%} of its samples lie at its peak."
        raise FrameError(Code.CLIPPED, problem, "Lower the gain or the transmit voltage.")
    means = np.einsum("tbsc->tbc", some) / some.shape[2]
    some -= means[:, :, None]
    power = np.einsum("tbsc,tbsc->tbc", some, some).reshape(len(some), BANDS, *samples.shape[2:]).sum(3)
    dead, noisy = _failed_channels(power, sequence.unused_elements)
    dead_transmits = np.flatnonzero(~power.any((1, 2))).tolist()
    health = ChannelHealth(dead, noisy, dead_transmits, frame.beamforming.negate_q, samples.shape[2])
    if len(dead + noisy) > MAX_FAILED_SHARE * (in_use := health.elements - len(sequence.unused_elements)):
        problem = f"{len(dead + noisy)} of the {in_use} channels are dead or noisy."
        raise FrameError(
            Code.TOO_FEW_ELEMENTS, problem, "Check the connector. List any that are off in unused_elements."
        )
    if sequence.is_iq and (offsets := _offsets(means, power / some.shape[2])).any():
        samples = samples - peak * offsets
    if dead or noisy:
        samples = samples.copy() if np.may_share_memory(samples, frame) else samples
        samples[:, :, dead + noisy] = 0
    return samples, health


def as_parts(frame: NDArray[Any], sequence: PulseSequence) -> NDArray[np.float32]:
    """Return a frame as contiguous (transmit, sample, element, part). Raises FrameError if it does not fit."""
    values = np.asarray(frame)
    shape = (*sequence.shape, 2 if sequence.is_iq else 1)
    if values.dtype.kind == "c":
        values = np.ascontiguousarray(values)[..., None].view(values.real.dtype)
    sizes = [size for size in values.shape if size > 1]
    if values.dtype.kind not in "fiu" or sizes != [size for size in shape if size > 1]:
        raise FrameError(
            Code.WRONG_SHAPE,
            f"The frame is {frame.dtype} of {frame.shape}, where the sequence has {sequence.describe_frame()}.",
            "Pass one frame of (transmit, sample, element).",
        )
    if values.dtype == np.float32 and values.flags.c_contiguous and values.flags.aligned:
        return values.reshape(shape)
    converted = frame_buffer(4 * values.size).view(np.float32).reshape(values.shape)
    with np.errstate(over="ignore"):
        np.copyto(converted, values)
    return converted.reshape(shape)


def _require_intact(samples: NDArray[np.float32], echoes: NDArray[np.float32]) -> None:
    """Raise FrameError if any of the `samples` is not finite, or if a run of zeros interrupts a transmit's `echoes`."""
    if not np.isfinite([samples.min(), samples.max()]).all():
        first = tuple(map(int, np.argwhere(~np.isfinite(samples))[0, :3]))
        problem = f"The frame has NaN or infinite samples, the first at (transmit, sample, element) {first}."
        raise FrameError(Code.NOT_FINITE, problem, "Acquire it again, or set what holds no signal to 0.")
    is_empty = ~echoes[:, :, :: max(1, echoes.shape[2] // 16)].any((2, 3))
    for transmit in np.flatnonzero(np.any(is_empty, 1)):
        rows = echoes[transmit]
        edges = np.flatnonzero(np.diff(~rows.any((1, 2)), prepend=False, append=False)).reshape(-1, 2)
        for start, end in edges.tolist():
            if start > 0 and end < len(rows) and end - start >= MIN_GAP_SAMPLES:
                fill = np.count_nonzero(rows[[start - 1, end]], (1, 2)).min() / np.count_nonzero(rows.any(0))
                if fill > MIN_FILL and abs(rows[[start - 1, end]]).max((1, 2)).min() > 1e-3 * abs(rows).max():
                    problem = f"The frame has lost {end - start} samples of transmit {transmit}: they are zero."
                    raise FrameError(Code.LOST_SAMPLES, problem, "Check the transfer from the scanner.")


def _offsets(means: NDArray[np.float32], variances: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the (element, 2) constants in I and Q that are too large to be chance, as from unsigned samples.

    In IQ such a constant lies within the echoes' band, so no filter removes it. `means` is
    (transmit, band, element x 2), and `variances` is (transmit, band, element).
    """
    offsets = np.median(means.mean(0), 0).reshape(-1, 2)
    common = np.median(offsets, 0)
    common *= abs(common) > OFFSET_SIGMAS * offsets.std(0) / np.sqrt(len(offsets))
    is_own = np.square(offsets - common).sum(1) > OWN_OFFSET_SHARE * np.median(variances.mean(0), 0)
    return np.where(is_own[:, None], offsets, common)


def _failed_channels(power: NDArray[np.float32], unused: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Return the dead and the noisy channels, from their (transmit, band, element) power.

    A multiplexed element receives in only some transmits, so a silent trace counts only if all of its traces are.
    """
    traces = np.count_nonzero(power.any(1), 0)
    heard = np.flatnonzero(traces)
    mean_power = power.sum(0)[:, heard] / traces[heard]
    db = 10 * np.log10(mean_power + 1e-9 * mean_power.max() + 1e-30)
    over_neighbours = _over_neighbours(db)
    over_array = db - np.median(db, 1, keepdims=True)
    is_noisy = (over_neighbours > NOISY_DB).sum(0) >= FAILED_BANDS
    # A wire's echo may reach one channel alone within a band, but only noise also raises its quietest band.
    is_noisy &= _over_neighbours(db[mean_power.any(1)].min(0, keepdims=True))[0] > NOISY_DB / 2
    weak_bands = ((over_neighbours < DEAD_DB) | (over_array < DEAD_GROUP_DB)).sum(0)
    # An echo may miss a good channel or reach it a band later, so a channel must also lack the strongest ones.
    is_faint = db.max(0) - np.median(db.max(0)) < DEAD_DB / 2
    is_dead = (weak_bands + is_faint > FAILED_BANDS) & (over_array[db.mean(1).argmax()] < DEAD_DB / 2)
    dead = {*np.flatnonzero(traces == 0).tolist(), *heard[is_dead & ~is_noisy].tolist()}
    return sorted(dead - set(unused)), sorted({*heard[is_noisy].tolist()} - set(unused))


def _over_neighbours(db: NDArray[Any]) -> NDArray[Any]:
    """Return how far each (band, element) level lies above the median of the nearest elements."""
    windows = sliding_window_view(np.pad(db, ((0, 0), (NEIGHBOURS, NEIGHBOURS)), "reflect"), 2 * NEIGHBOURS + 1, 1)
    return db - np.sort(windows, 2)[..., NEIGHBOURS]
