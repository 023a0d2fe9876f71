"""Delay-and-sum of each probe's echoes at a fixed speed, kept apart by the dip and the angle of reflection."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.errors import UsctError
from usct_edge.training.mux.models.base import Tables
from usct_edge.training.mux.models.blocks import Blocks
from usct_edge.training.mux.models.layout import MM_PER_US, Layout, centres

DIPS, ANGLES = 3, 2
BANDS = DIPS * ANGLES
LAGS = 4  # depths within a cell, fetched together: a gather costs by the row, and not by the row's length
SAMPLES_PER_PERIOD = 3
SLOWEST_DIRECT_MM_PER_US = 1.4
MUTE_PERIODS = 3.0
WIDEST_ANGLE = math.radians(50)  # of incidence; beyond it, total reflection swamps the image
MOST_MEMBERS = 48  # traces summed in one band of one cell
GAIN = 200.0  # brings the echo of a step from fat to muscle near 1
BLANK = 0  # Each block's rows begin with one of zeros. The first stands for every muted sample.


class Migration(Tables):
    """Works in each probe's own frame, depth from its face, so both probes share one table of delays."""

    def __init__(self, blocks: Blocks, layout: Layout) -> None:
        super().__init__()
        geometry = layout.geometry
        starts_us = {geometry.paths[path].start_us for path in geometry.echo_paths}
        if len(starts_us) > 1:
            raise UsctError("The edge preset needs both probes to record their own echoes from the same start_us.")
        phases = round(blocks.block_us * geometry.pulse_mhz * SAMPLES_PER_PERIOD)
        step_us = blocks.block_us / phases
        lags_us = centres(2 * layout.cell_mm / MM_PER_US, LAGS) - layout.cell_mm / MM_PER_US
        instants_us = blocks.block_us + np.arange(phases)[:, None] * step_us + lags_us
        synthesis = blocks.synthesis(instants_us.ravel(), 3).reshape(3, blocks.rank, phases, LAGS)
        synthesis = np.pad(synthesis, ((0, 0), (0, 0), (1, 0), (0, 0)))
        # (neighbouring block, probe, rank) -> (phase, probe, lag)
        self.synthesis = self.table(np.einsum("nkfl,pq->npkfql", synthesis, np.eye(2)).reshape(6 * blocks.rank, -1))
        trace = np.arange(layout.offset_mm.size).reshape(layout.offset_mm.shape)
        # A record's first and last blocks stand in for their missing neighbours, on which no sample used depends.
        block = (np.arange(blocks.count)[:, None, None] + [[-1], [0], [1]]).clip(0, blocks.count - 1)
        near = (trace.reshape(-1, 1, 1, 1) + np.arange(2) * trace.size) * blocks.count + block
        self.near = self.table(near.ravel(), torch.int32)

        z = centres(geometry.depth_mm, layout.rows)[: layout.echo_rows, None, None, None]
        x = centres(geometry.width_mm, layout.columns)[:, None, None]
        out, back = x - geometry.source_x_mm, x - layout.group_x_mm[:, None]
        flight_us = (np.hypot(z, out) + np.hypot(z, back)) / MM_PER_US
        record_us = flight_us + geometry.pulse_peak_us - starts_us.pop()
        direct_us = abs(layout.offset_mm) / SLOWEST_DIRECT_MM_PER_US + MUTE_PERIODS / geometry.pulse_mhz
        incoming, outgoing = np.arctan2(out, z), np.arctan2(back, z)
        dip, angle = (incoming + outgoing) / 2, abs(incoming - outgoing) / 2
        edge_us = 3 * blocks.smoothing_us + lags_us[-1]
        recorded = (record_us > edge_us) & (record_us < geometry.duration_us - edge_us)
        heard = recorded & (flight_us > direct_us) & (angle < WIDEST_ANGLE)
        block, phase = np.divmod(np.round(record_us / step_us).astype(int), phases)
        row = np.where(heard, (trace * blocks.count + block) * (phases + 1) + phase + 1, BLANK)
        row = _in_bands(*(table.reshape(layout.echo_rows * layout.columns, -1) for table in (row, dip, angle)))
        self.index = self.table(row, torch.int32)

        source = row // (blocks.count * (phases + 1)) % len(geometry.source_x_mm)
        members = (row != BLANK).sum(1) + 4  # The few echoes of a sparse band are not raised to full strength.
        fold = [((source == n) & (row != BLANK)).sum(1) / members for n in range(len(geometry.source_x_mm))]
        self.fold = self.table(np.array(fold).reshape(len(fold), -1))
        self.shape = layout.echo_rows, layout.columns
        # Echoes weaken with depth about as its square root.
        depth = z[:, :, 0, 0] / geometry.wavelength_mm
        self.gain = self.table(GAIN * np.sqrt(depth + 2) / members.reshape(BANDS, *self.shape))

    def forward(self, traces: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From weighted traces (batch, probe, group, source, block, rank) and their (batch, probe, source) weights.

        Returns images (batch x probe, band x lag, row, column) and their coverage (batch x probe, band, row, column).
        """
        batch = len(traces)
        near = traces.flatten(1, 4).index_select(1, self.near).reshape(-1, len(self.synthesis))
        table = (near @ self.synthesis).reshape(batch, -1, 2 * LAGS)  # rows are (trace, instant)
        sums = table.index_select(1, self.index.flatten()).reshape(batch * BANDS, self.index.shape[1], -1).sum(1)
        # Two moves of one axis each, which ONNX Runtime does several times as fast as one general permutation.
        images = sums.reshape(batch * BANDS, -1, 2 * LAGS).transpose(1, 2).reshape(batch, BANDS, 2, -1).transpose(1, 2)
        coverage = (weights @ self.fold).reshape(batch * 2, BANDS, *self.shape)
        images = images.reshape(batch * 2, BANDS, LAGS, *self.shape) * (self.gain / (coverage + 0.2))[:, :, None]
        return images.flatten(1, 2), coverage


def _in_bands(row: NDArray[np.int_], dip: NDArray[np.float64], angle: NDArray[np.float64]) -> NDArray[np.int_]:
    """From (cell, trace) to (band, member, cell): each cell's rows in equal bands, by dip and then by angle."""
    size = min(MOST_MEMBERS, math.ceil((row != BLANK).sum(1).max() / BANDS))
    bands = np.full((BANDS, size, len(row)), BLANK)
    dip, angle = dip.round(9), angle.round(9)  # so that ties break alike on every machine
    for cell, rows in enumerate(row):
        heard = np.flatnonzero(rows != BLANK)
        heard = heard[np.argsort(angle[cell, heard], kind="stable")][: BANDS * size]
        for d, alike in enumerate(np.array_split(heard[np.argsort(dip[cell, heard], kind="stable")], DIPS)):
            for a, band in enumerate(np.array_split(alike[np.argsort(angle[cell, alike], kind="stable")], ANGLES)):
                # Ascending rows keep neighbouring cells on neighbouring memory.
                bands[d * ANGLES + a, : len(band), cell] = np.sort(rows[band])
    return bands
