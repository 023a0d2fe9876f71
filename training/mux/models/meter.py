"""Signal statistics of every element, measured inside the graph so that the frame is read only once.

Elements are judged by the direct wave along their own probe. It never crosses the body, so a bone's
shadow cannot be mistaken for a broken element.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usct_edge.runtime.models.mux.limits import DEAD_DB, NOISY_DB
from usct_edge.training.mux.models.base import Tables
from usct_edge.training.mux.models.blocks import Blocks, Coefficients

NOISE_WINDOWS = 5  # The quietest fifth of a trace gives its noise floor.
SILENCE = 1e-7  # an energy floor that bounds every ratio, as a fraction of the frame's mean energy


class Readings(NamedTuple):
    """The levels, SNRs and arrival times from which the health of each element is judged."""

    power: Tensor  # (batch,): mean block energy, which is not finite if any sample is not
    transmitter_level_db: Tensor  # (batch, probe, source)
    transmitter_snr_db: Tensor
    receiver_level_db: Tensor  # (batch, probe, receiver)
    receiver_snr_db: Tensor
    shot_snr_db: Tensor  # (batch, path, source)
    crossing_db: Tensor  # (batch, probe, source): the wave at the other probe, relative to free-space propagation
    arrival_us: Tensor  # (batch, path, source, receiver): the strongest arrival, to within a block

    @property
    def live_transmitters(self) -> Tensor:
        """A mask (batch, probe, source) that is 1 where a transmitter is neither noisy nor dead, and 0 elsewhere."""
        return ((self.transmitter_snr_db >= NOISY_DB) & (self.transmitter_level_db >= DEAD_DB)).float()

    @property
    def live_receivers(self) -> Tensor:
        """A mask (batch, probe, receiver) that is 1 where a receiver is neither noisy nor dead, and 0 elsewhere."""
        return ((self.receiver_snr_db >= NOISY_DB) & (self.receiver_level_db >= DEAD_DB)).float()


def decibels(energy: Tensor) -> Tensor:
    """Convert an energy or a power ratio to dB."""
    return torch.log(energy) * (10 / math.log(10))


def weighted_mean(values: Tensor, weights: Tensor, dim: int) -> Tensor:
    """Return the weighted mean along `dim`. The weights need not sum to 1."""
    return (values * weights).sum(dim) / weights.sum(dim)


def _near_best(values: Tensor) -> Tensor:
    """Return the lowest value in the top eighth of the last axis, so that most partner elements may have failed."""
    count = max(1, values.shape[-1] // 8)
    return values.topk(count).values[..., count - 1]


def _best_level(level_db: Tensor, clear: Tensor) -> Tensor:
    """Return the lowest level in the top quarter of the last axis, counting only `clear` elements; 0 if none is."""
    best = torch.where(clear, level_db, -1000.0).topk(max(1, level_db.shape[-1] // 4)).values
    least = torch.where(best > -1000, best, 1000.0).amin(-1, keepdim=True)
    return torch.where(least < 1000, least, 0.0)


class Meter(Tables):
    """Measures each element's level and SNR from the block energies of a frame."""

    def __init__(self, blocks: Blocks) -> None:
        super().__init__()
        geometry = blocks.geometry
        offset_wavelengths = abs(geometry.offset_mm) / geometry.wavelength_mm
        # Energy falls as 1 / distance. Readings are normalised to ten wavelengths, and near pairs weigh most.
        self.spreading = self.table((offset_wavelengths + 0.1) / 10)
        self.trust = self.table((offset_wavelengths + 0.1) / (offset_wavelengths**2 + 16))
        self.echo_paths = self.table(geometry.echo_paths, torch.int64)
        self.through_paths = self.table(geometry.through_paths, torch.int64)
        self.spreading_across = self.table(geometry.distance_mm[geometry.through_paths] / geometry.wavelength_mm / 10)
        pairs = np.eye(blocks.count)[:-1] + np.eye(blocks.count)[1:]
        filled = np.eye(blocks.count)[: geometry.samples // blocks.samples]
        windows = [2 * part.mean(0) for part in np.array_split(filled, min(NOISE_WINDOWS, len(filled)))]
        self.pairs = self.table(pairs)
        self.windows = self.table(np.array(windows))
        self.centres_us = self.table((np.arange(blocks.count)[None] + 0.5) * blocks.block_us)

    def forward(self, coefficients: Coefficients) -> Readings:
        """Return the readings for a batch of compressed frames."""
        batch, paths, sources, blocks, receivers = coefficients.energy.shape
        energy = coefficients.energy.flatten(1)
        power = energy.mean(1)
        # The power is clamped because the exporter treats an added constant below 1e-8 as 0, and drops it.
        energy = (energy / power[:, None].clamp(min=1e-36) + SILENCE).reshape(-1, blocks, receivers)
        trace_shape = batch, paths, sources, receivers
        peak = (self.pairs @ energy).amax(1).reshape(trace_shape)
        noise = (self.windows @ energy).amin(1).reshape(trace_shape)
        sharpened = energy * energy
        arrival_us = ((self.centres_us @ sharpened)[:, 0] / sharpened.sum(1)).reshape(trace_shape)
        # In pure noise, the strongest pair of blocks has about twice the energy of the quietest window.
        snr = (peak / noise - 2).clamp(min=0.1)

        direct_snr = snr.index_select(1, self.echo_paths) * self.spreading
        transmitter_snr_db, receiver_snr_db = decibels(_near_best(direct_snr)), decibels(direct_snr.amax(2))
        clear_transmitters, clear_receivers = transmitter_snr_db >= NOISY_DB, receiver_snr_db >= NOISY_DB

        # A trace's level in dB is its transmitter's plus its receiver's. Both are fitted, ignoring noisy partners.
        level = decibels(peak.index_select(1, self.echo_paths) * self.spreading)
        by_receivers = self.trust * (clear_receivers[:, :, None].float() + 1e-6)
        by_transmitters = self.trust * (clear_transmitters[..., None].float() + 1e-6)
        receiver_db = torch.zeros_like(receiver_snr_db)
        for _ in range(3):
            transmitter_db = weighted_mean(level - receiver_db[:, :, None], by_receivers, 3)
            receiver_db = weighted_mean(level - transmitter_db[..., None], by_transmitters, 2)
        across = decibels(peak.index_select(1, self.through_paths) * self.spreading_across)
        listening = clear_receivers.flip(1)[:, :, None].float() + 1e-6
        crossing_db = weighted_mean(across - receiver_db.flip(1)[:, :, None], listening, 3) - transmitter_db
        best_receivers = _best_level(receiver_db, clear_receivers)
        transmitter_db = transmitter_db + best_receivers
        best_transmitters = _best_level(transmitter_db.flatten(1), clear_transmitters.flatten(1))[..., None]
        return Readings(
            power=power,
            transmitter_level_db=transmitter_db - best_transmitters,
            transmitter_snr_db=transmitter_snr_db,
            receiver_level_db=receiver_db - best_receivers,
            receiver_snr_db=receiver_snr_db,
            shot_snr_db=decibels(snr).mean(3),
            crossing_db=crossing_db,
            arrival_us=arrival_us,
        )
