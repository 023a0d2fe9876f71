"""Delay-and-sum of each probe's echoes at a fixed speed, in separate bands of dip and of reflection angle."""

import math

import numpy as np
import torch
from torch import Tensor

from usct_edge.runtime.core.errors import UsctError
from usct_edge.training.mux.models.base import Tables
from usct_edge.training.mux.models.blocks import Blocks
from usct_edge.training.mux.models.delay_and_sum import BLANK, LAGS, DelayAndSum, in_bands, in_mirrored_bands
from usct_edge.training.mux.models.layout import MM_PER_US, Layout, centres

DIPS, ANGLES = 3, 2
BANDS = DIPS * ANGLES
SAMPLES_PER_PERIOD = 3
MAX_MEMBERS = 48  # traces summed in one band of one cell
SHALLOW_DIPS, SHALLOW_MEMBERS = 2, 32
SHALLOW_BANDS = SHALLOW_DIPS * ANGLES


class Migration(Tables):
    """Forms a deep and a shallow image of each probe's echoes.

    Depth is measured from each probe's own face, so both probes share one table of delays. The deep image takes the
    echoes that arrive after the direct wave. The shallow image takes what the deep one omits near the probe: wide
    angles, and the direct wave itself. Those say the most about the speed of a thin lesion.
    """

    def __init__(self, blocks: Blocks, layout: Layout) -> None:
        super().__init__()
        geometry = layout.geometry
        tuning = blocks.tuning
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
        # The first and last blocks replace their own missing neighbours. No sample that is used depends on those.
        block = (np.arange(blocks.count)[:, None, None] + [[-1], [0], [1]]).clip(0, blocks.count - 1)
        near = (trace.reshape(-1, 1, 1, 1) + np.arange(2) * trace.size) * blocks.count + block
        self.near = self.table(near.ravel(), torch.int32)

        z = centres(geometry.depth_mm, layout.rows)[: layout.echo_rows, None, None, None]
        x = centres(geometry.width_mm, layout.columns)[:, None, None]
        source_dx, receiver_dx = x - geometry.source_x_mm, x - layout.group_x_mm[:, None]
        flight_us = (np.hypot(z, source_dx) + np.hypot(z, receiver_dx)) / MM_PER_US
        record_us = flight_us + geometry.pulse_peak_us - starts_us.pop()
        direct_us = abs(layout.offset_mm) / tuning.slowest_direct_mm_per_us + tuning.mute_periods / geometry.pulse_mhz
        incoming, outgoing = np.arctan2(source_dx, z), np.arctan2(receiver_dx, z)
        dip, angle = (incoming + outgoing) / 2, abs(incoming - outgoing) / 2
        edge_us = 3 * blocks.smoothing_us + lags_us[-1]
        recorded = (record_us > edge_us) & (record_us < geometry.duration_us - edge_us)
        in_deep_image = recorded & (flight_us > direct_us) & (angle < math.radians(tuning.widest_angle_deg))
        block, phase = np.divmod(np.round(record_us / step_us).astype(int), phases)
        row = (trace * blocks.count + block) * (phases + 1) + phase + 1
        rows_per_trace = blocks.count * (phases + 1)
        sources = len(geometry.source_x_mm)
        # Echoes weaken with depth about as its square root.
        gain = tuning.echo_gain * np.sqrt(z[:, :, 0, 0] / geometry.wavelength_mm + 2)
        members = in_bands(np.where(in_deep_image, row, BLANK), dip, angle, (DIPS, ANGLES), MAX_MEMBERS)
        self.deep = DelayAndSum(members, rows_per_trace, sources, gain)
        top = slice(layout.shallow_rows)
        is_level = abs(dip) < math.radians(tuning.steepest_dip_deg)
        left_out = np.where(~in_deep_image & (record_us < geometry.duration_us - edge_us) & is_level, row, BLANK)
        members = in_mirrored_bands(left_out[top], dip[top], angle[top], (SHALLOW_DIPS, ANGLES), SHALLOW_MEMBERS)
        past_direct = 1 / (1 + np.exp(1.3 * (tuning.direct_cells - np.arange(layout.shallow_rows)[:, None])))
        self.shallow = DelayAndSum(
            members, rows_per_trace, sources, gain[top] * (tuning.direct_gain + 0.7 * past_direct)
        )

    def forward(self, traces: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the deep and the shallow images, each (batch, probe, band, lag, row, column).

        `traces` is (batch, probe, group, source, block, rank), already scaled by `weights` (batch, probe, source).
        """
        near = traces.flatten(1, 4).index_select(1, self.near).reshape(-1, len(self.synthesis))
        table = (near @ self.synthesis).reshape(len(traces), -1, 2 * LAGS)  # rows are (trace, instant)
        return self.deep(table, weights), self.shallow(table, weights)
