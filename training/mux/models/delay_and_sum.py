"""Delay-and-sum as one gather: each cell of an image sums rows of a table of samples, in bands of like rays."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.training.mux.models.base import Tables

LAGS = 4  # values in a row for each probe. A gather costs by the row, and not by the row's length.
BLANK = 0  # The table's first row is zeros, and stands for every sample that is left out.


class DelayAndSum(Tables):
    def __init__(self, members: NDArray[np.int_], rows_a_trace: int, sources: int, gain: NDArray[np.float64]) -> None:
        """`members` is from `in_bands`. The table's traces run over sources fastest. `gain` is (row, 1)."""
        super().__init__()
        self.bands, self.size, *self.shape = members.shape
        self.index = self.table(members.ravel(), torch.int32)
        source, used = members // rows_a_trace % sources, members != BLANK
        count = used.sum(1) + 4  # The few echoes of a sparse band are not raised to full strength.
        self.fold = self.table(np.array([(((source == n) & used).sum(1) / count).ravel() for n in range(sources)]))
        self.gain = self.table(gain / count)

    def coverage(self, weights: Tensor) -> Tensor:
        """Turn (batch, probe, source) weights into each band's share of its rays, (batch, probe, band, row, column)."""
        return (weights @ self.fold).reshape(-1, 2, self.bands, *self.shape)

    def forward(self, table: Tensor, weights: Tensor) -> Tensor:
        """Turn a table (batch, row, probe x lag) of weighted samples into (batch, probe, band, lag, row, column)."""
        batch, bands = len(table), self.bands
        sums = table.index_select(1, self.index).reshape(batch * bands, self.size, -1).sum(1)
        # Two moves of one axis each, which ONNX Runtime does several times as fast as one general permutation.
        images = sums.reshape(batch * bands, -1, 2 * LAGS).transpose(1, 2).reshape(batch, bands, 2, -1).transpose(1, 2)
        scale = self.gain / (self.coverage(weights) + 0.2)
        return images.reshape(batch, 2, bands, LAGS, *self.shape) * scale[:, :, :, None]


def in_bands(
    rows: NDArray[np.int_], dip: NDArray[np.float64], angle: NDArray[np.float64], bands: tuple[int, int], most: int
) -> NDArray[np.int_]:
    """Split each cell's table rows into equal bands, first by dip and then by angle.

    The three arrays are (row, column, group, source), and the result is (band, member, row, column). A band has at
    `most` that many members, and the widest angles are left out first.
    """
    (dips, angles), shape = bands, rows.shape[:2]
    # Rounding makes ties break alike on every machine.
    dip, angle = (table.round(9).reshape(math.prod(shape), -1) for table in (dip, angle))
    rows = rows.reshape(dip.shape)
    size = max(1, min(most, math.ceil((rows != BLANK).sum(1).max() / (dips * angles))))
    members = np.full((dips * angles, size, len(rows)), BLANK)
    for cell, candidates in enumerate(rows):
        heard = np.flatnonzero(candidates != BLANK)
        heard = heard[np.argsort(angle[cell, heard], kind="stable")][: len(members) * size]
        for d, alike in enumerate(np.array_split(heard[np.argsort(dip[cell, heard], kind="stable")], dips)):
            for a, band in enumerate(np.array_split(alike[np.argsort(angle[cell, alike], kind="stable")], angles)):
                # Ascending rows keep neighbouring cells on neighbouring memory.
                members[d * angles + a, : len(band), cell] = np.sort(candidates[band])
    return members.reshape(-1, size, *shape)


def in_mirrored_bands(
    rows: NDArray[np.int_], dip: NDArray[np.float64], angle: NDArray[np.float64], bands: tuple[int, int], most: int
) -> NDArray[np.int_]:
    """As `in_bands`, but the right half breaks its ties as the mirror of the left, so that images mirror exactly."""
    members, half = in_bands(rows, dip, angle, bands, most), rows.shape[1] // 2
    mirrored = in_bands(rows[..., ::-1, ::-1], -dip[..., ::-1, ::-1], angle[..., ::-1, ::-1], bands, most)
    members[..., half:] = mirrored.reshape(*bands, *members.shape[1:])[::-1].reshape(members.shape)[..., half:]
    return members
