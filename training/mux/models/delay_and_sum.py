"""Delay-and-sum as one gather: each image cell sums rows of a table of samples, in bands of similar rays."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.training.mux.models.base import Tables

LAGS = 4  # A table row has this many values per probe. A gather's cost depends on the row count, not the length.
BLANK = 0  # The table's first row is zeros, and stands for every sample that is left out.


class DelayAndSum(Tables):
    """Forms one image per band from a table of samples, with delays that are precomputed as row indices."""

    def __init__(self, members: NDArray[np.int_], rows_per_trace: int, sources: int, gain: NDArray[np.float64]) -> None:
        """Take `members` from `in_bands`, and a `gain` of (row, 1). Source is the table's fastest trace axis."""
        super().__init__()
        self.bands, self.size, *self.shape = members.shape
        self.index = self.table(members.ravel(), torch.int32)
        source = members // rows_per_trace % sources
        used = members != BLANK
        count = used.sum(1) + 4  # The few echoes of a sparse band are not raised to full strength.
        self.fold = self.table(np.array([(((source == n) & used).sum(1) / count).ravel() for n in range(sources)]))
        self.gain = self.table(gain / count)

    def coverage(self, weights: Tensor) -> Tensor:
        """Turn weights (batch, probe, source) into each band's weighted fold, (batch, probe, band, row, column).

        The fold is normalised: it is near 1 for a full band whose weights are 1.
        """
        return (weights @ self.fold).reshape(-1, 2, self.bands, *self.shape)

    def forward(self, table: Tensor, weights: Tensor) -> Tensor:
        """Turn a table (batch, row, probe x lag) of weighted samples into (batch, probe, band, lag, row, column)."""
        batch = len(table)
        bands = self.bands
        sums = table.index_select(1, self.index).reshape(batch * bands, self.size, -1).sum(1)
        # ONNX Runtime runs these two transposes several times as fast as one general permutation.
        images = sums.reshape(batch * bands, -1, 2 * LAGS).transpose(1, 2).reshape(batch, bands, 2, -1).transpose(1, 2)
        scale = self.gain / (self.coverage(weights) + 0.2)
        return images.reshape(batch, 2, bands, LAGS, *self.shape) * scale[:, :, :, None]


def in_bands(
    rows: NDArray[np.int_],
    dip: NDArray[np.float64],
    angle: NDArray[np.float64],
    bands: tuple[int, int],
    max_members: int,
) -> NDArray[np.int_]:
    """Split each cell's table rows into equal bands, first by dip and then by angle.

    The three arrays are (row, column, group, source), and the result is (band, member, row, column). `bands` holds the
    numbers of dips and angles. `max_members` limits the size of a band, and the widest angles are dropped first.
    """
    dips, angles = bands
    shape = rows.shape[:2]
    # Rounding makes ties break alike on every machine.
    dip, angle = (table.round(9).reshape(math.prod(shape), -1) for table in (dip, angle))
    rows = rows.reshape(dip.shape)
    size = max(1, min(max_members, math.ceil((rows != BLANK).sum(1).max() / (dips * angles))))
    members = np.full((dips * angles, size, len(rows)), BLANK)
    for cell, candidates in enumerate(rows):
        used = np.flatnonzero(candidates != BLANK)
        used = used[np.argsort(angle[cell, used], kind="stable")][: len(members) * size]
        for dip_band, same_dip in enumerate(np.array_split(used[np.argsort(dip[cell, used], kind="stable")], dips)):
            for angle_band, band in enumerate(
                np.array_split(same_dip[np.argsort(angle[cell, same_dip], kind="stable")], angles)
            ):
                # Ascending rows keep neighbouring cells on neighbouring memory.
                members[dip_band * angles + angle_band, : len(band), cell] = np.sort(candidates[band])
    return members.reshape(-1, size, *shape)


def in_mirrored_bands(
    rows: NDArray[np.int_],
    dip: NDArray[np.float64],
    angle: NDArray[np.float64],
    bands: tuple[int, int],
    max_members: int,
) -> NDArray[np.int_]:
    """Split as `in_bands` does, but break ties symmetrically in the two halves, so that images mirror exactly."""
    members = in_bands(rows, dip, angle, bands, max_members)
    half = rows.shape[1] // 2
    mirrored = in_bands(rows[..., ::-1, ::-1], -dip[..., ::-1, ::-1], angle[..., ::-1, ::-1], bands, max_members)
    members[..., half:] = mirrored.reshape(*bands, *members.shape[1:])[::-1].reshape(members.shape)[..., half:]
    return members
