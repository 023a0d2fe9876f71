"""The only pass over a raw frame: each block of a trace becomes a few coefficients that hold its low band.

All later stages see the traces through a Gaussian low-pass filter. The basis is that filter's best low-rank factor, so
one small matrix product with the coefficients gives filtered samples at any times.
"""

import math
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.models.base import Tables
from usct_edge.training.mux.models.tuning import DEFAULT, Tuning


class Coefficients(NamedTuple):
    """A compressed frame, with each trace's DC offset. An ADC offset of one count is as large as a deep echo."""

    values: Tensor  # (batch, path, source, block, rank, receiver)
    offset: Tensor  # (batch, path, source, receiver): the DC offset's part of each block's first coefficient
    energy: Tensor  # (batch, path, source, block, receiver), without the DC offset


class Blocks(Tables):
    """Splits each trace into blocks of samples, and projects each block onto a low-band basis."""

    def __init__(self, geometry: Geometry, tuning: Tuning = DEFAULT) -> None:
        super().__init__()
        self.geometry, self.tuning = geometry, tuning
        self.smoothing_us = tuning.smoothing_periods / geometry.pulse_mhz
        wanted = round(tuning.block_periods * geometry.rate_mhz / geometry.pulse_mhz)
        # A length that divides the record saves a padded copy of the frame.
        lengths = range(math.ceil(0.8 * wanted), math.floor(1.2 * wanted) + 1)
        self.samples = min(lengths, key=lambda n: (geometry.samples % n > 0, abs(n - wanted)))
        self.count = math.ceil(geometry.samples / self.samples)
        self.block_us = self.samples / geometry.rate_mhz
        self.rank = math.ceil(tuning.coefficients_per_period * self.block_us * geometry.pulse_mhz)
        instants_us = np.arange(-self.samples, 2 * self.samples) / geometry.rate_mhz
        basis = np.linalg.svd(self._filter(instants_us), full_matrices=False)[2][: self.rank]
        basis *= np.sign(basis[:, :1])  # LAPACK builds differ in the signs of singular vectors.
        # A Householder reflection puts all of the DC offset in the first coefficient, where it is cheap to remove.
        householder = basis.sum(1) / np.linalg.norm(basis.sum(1)) + np.eye(self.rank)[0]
        self._basis = basis - np.outer(householder, householder @ basis) * (2 / (householder @ householder))
        self.basis = self.table(self._basis)
        self.others = self.table(1 - np.eye(self.rank)[:1])
        # Echo paths are quiet in their later half. A crossing pulse may come at any time, but its mean is zero.
        crosses = np.array([fires != listens for fires, listens in geometry.path_probes])[:, None]
        quiet = crosses | (np.arange(self.count) >= self.count // 2)
        self.to_offset = self.table((quiet / quiet.sum(1, keepdims=True))[:, None, None])

    def factors(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return one block's orthonormal basis, (rank, sample), and a whole trace's, (block x rank, time)."""
        basis = self._basis.astype(np.float32)
        return basis, np.kron(np.eye(self.count, dtype=np.float32), basis)[:, : self.geometry.samples]

    def synthesis(self, instants_us: NDArray[np.float64], blocks: int) -> NDArray[np.float64]:
        """Return the matrix (blocks x rank, instant) that turns consecutive blocks into filtered samples.

        `instants_us` are measured from the start of the first block.
        """
        return np.vstack([self._basis @ self._filter(instants_us - n * self.block_us).T for n in range(blocks)])

    def forward(self, frames: Tensor) -> Coefficients:
        """Compress raw frames (batch, path, source, time, receiver), and measure their DC offsets and energies."""
        return self.described(self.compress(frames))

    def compress(self, frames: Tensor) -> Tensor:
        """Return the frames with each trace as its coefficients, (batch, path, source, block x rank, receiver)."""
        shots = frames.flatten(0, 2)
        if missing := self.count * self.samples - self.geometry.samples:
            shots = F.pad(shots, (0, 0, 0, missing), "reflect")
        values = self.basis @ shots.reshape(-1, self.samples, frames.shape[-1])
        return values.reshape(*frames.shape[:3], -1, frames.shape[-1])

    def described(self, traces: Tensor) -> Coefficients:
        """Measure the DC offsets and block energies of traces that `compress` returned."""
        receivers = traces.shape[-1]
        values = traces.reshape(-1, self.rank, receivers)
        by_block = (*traces.shape[:3], self.count, receivers)
        first = values[:, 0].reshape(by_block)
        offset = self.to_offset @ first
        energy = (self.others @ (values * values)).reshape(by_block) + (first - offset) * (first - offset)
        return Coefficients(values.reshape(*by_block[:4], self.rank, receivers), offset[:, :, :, 0], energy)

    def _filter(self, instants_us: NDArray[np.float64]) -> NDArray[np.float64]:
        apart = (instants_us[:, None] - np.arange(self.samples) / self.geometry.rate_mhz) / self.smoothing_us
        return np.exp(-0.5 * apart**2) / (math.sqrt(2 * math.pi) * self.smoothing_us * self.geometry.rate_mhz)
