"""First arrivals: their times and strengths, and their back-projection along straight rays."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from usct_edge.training.mux.models.base import Tables
from usct_edge.training.mux.models.blocks import Blocks
from usct_edge.training.mux.models.layout import MM_PER_US, Layout, centres

SAMPLES_PER_PERIOD = 3


class Arrivals(NamedTuple):
    """The first arrival of each pooled trace. Every shape starts with (batch, 4, group, source), echo paths first."""

    delays: Tensor  # four picks, in periods after the arrival time in soft tissue
    log_energy: Tensor  # corrected for geometric spreading
    skew: Tensor  # Its sign is the pulse's polarity.
    wave: Tensor  # the samples around the arrival, of unit energy
    pulse: Tensor  # weights that sum to 1 over those samples, and mark the arrival


class Picker(Tables):
    """Picks each pooled trace's first arrival. Every pick is a smooth function of the trace."""

    def __init__(self, blocks: Blocks, layout: Layout) -> None:
        super().__init__()
        geometry = layout.geometry
        paths = [geometry.paths[path] for path in geometry.echo_paths + geometry.through_paths]
        distance_mm = np.stack([np.hypot(layout.offset_mm, depth * geometry.depth_mm) for depth in (0, 0, 1, 1)])
        due_us = distance_mm / MM_PER_US + geometry.pulse_peak_us - np.array([[[path.start_us]] for path in paths])
        crossing_us = geometry.depth_mm / MM_PER_US
        earliest, latest = blocks.tuning.earliest_crossing, blocks.tuning.latest_crossing
        length = int(np.ceil((latest - earliest) * crossing_us / blocks.block_us)) + 2
        first = np.floor((due_us - (1 - earliest) * crossing_us) / blocks.block_us - 0.5).astype(int).clip(min=-1)
        window = first[..., None] + np.arange(length)
        trace = np.arange(first.size).reshape(first.shape)[..., None]
        self.index = self.table(trace * blocks.count + window.clip(0, blocks.count - 1), torch.int32)
        self.recorded = self.table(((window >= 0) & (window < blocks.count))[..., None])

        self.step_us = 1 / (SAMPLES_PER_PERIOD * geometry.pulse_mhz)
        instants_us = np.arange(0, length * blocks.block_us, self.step_us)
        # The filter is truncated near the window's ends, so the samples there are tapered.
        taper = np.clip(np.minimum(instants_us, instants_us[-1] - instants_us) / (6 * blocks.smoothing_us) - 0.5, 0, 1)
        self.synthesis = self.table(blocks.synthesis(instants_us, length) * taper)
        self.running_sum = self.table(np.triu(np.ones((len(instants_us),) * 2)))
        self.instants_us = self.table(instants_us[:, None])
        self.lateness_us = self.table(first * blocks.block_us - due_us)
        self.periods = geometry.pulse_mhz
        self.spreading = self.table(np.log(distance_mm / geometry.wavelength_mm + 0.5))

    def forward(self, traces: Tensor) -> Arrivals:
        """Pick the arrivals of pooled traces (batch, 4, group, source, block, rank), with the echo paths first."""
        rows = traces.flatten(1, 4).index_select(1, self.index.flatten()).unflatten(1, self.index.shape)
        wave = (rows * self.recorded).reshape(-1, len(self.synthesis)) @ self.synthesis  # (trace, instant)
        power = wave * wave
        energy = power.sum(1, keepdim=True).clamp(min=1e-9)
        skew = (power * wave).sum(1).reshape(traces.shape[:4])
        power = power / energy
        # Fourth powers let noise ahead of the arrival add almost nothing to the running sum.
        peaks = power * power
        cumulative = peaks @ self.running_sum
        total = cumulative[:, -1:].clamp(min=1e-12)
        onsets = [
            torch.exp(cumulative * (-1 / share / total)).sum(1, keepdim=True) * self.step_us for share in (0.003, 0.1)
        ]
        centres_us = [peaks @ self.instants_us / total, power @ self.instants_us]
        picks = torch.cat([*onsets, *centres_us], 1).reshape(*traces.shape[:4], 4)
        log_energy = torch.log(energy).reshape(traces.shape[:4])
        delays = (picks + self.lateness_us[..., None]) * self.periods
        wave, pulse = (values.reshape(*traces.shape[:4], -1) for values in (wave * energy.rsqrt(), peaks / total))
        return Arrivals(delays, log_energy + self.spreading, skew, wave, pulse)


class BackProjector(Tables):
    """Back-projects features of transmitted rays onto a half-resolution grid, as their mean and trend with angle."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        geometry = layout.geometry
        z_mm = centres(geometry.depth_mm, layout.rows // 2)[:, None]
        x_mm = centres(geometry.width_mm, layout.columns // 2)
        source_x = geometry.source_x_mm[:, None, None]
        groups, sources = layout.offset_mm.shape
        index, weight, tilt = [], [], []
        for side, probe in enumerate(geometry.probes):
            downwards = probe == geometry.top_probe
            slope = (x_mm - source_x) / (z_mm if downwards else geometry.depth_mm - z_mm)
            landing_mm = source_x + slope * geometry.depth_mm
            group = np.interp(landing_mm, layout.group_x_mm, np.arange(groups))
            below = np.minimum(group.astype(int), groups - 2)
            missed = abs(landing_mm - landing_mm.clip(*layout.group_x_mm[[0, -1]])) / (2 * geometry.wavelength_mm)
            for neighbour, share in ((below, 1 - (group - below)), (below + 1, group - below)):
                index.append((side * groups + neighbour) * sources + np.arange(sources)[:, None, None])
                weight.append(share * np.clip(1 - missed, 0, 1))
                tilt.append(np.clip(slope * (2 if downwards else -2) * geometry.depth_mm / geometry.width_mm, -2, 2))
        self.shape = len(z_mm), len(x_mm)
        by_cell = [np.concatenate(table).reshape(4 * sources, -1).T for table in (index, weight, tilt)]
        self.index = self.table(by_cell[0], torch.int32)
        self.moments = self.table(np.stack([by_cell[1], by_cell[1] * by_cell[2]], 1))
        self.reach = self.table(by_cell[1].T.reshape(2, 2, sources, -1).sum(1))

    def forward(self, features: Tensor, weights: Tensor) -> Tensor:
        """Back-project features (batch, probe, group, source, channel) with weights (batch, probe, group, source).

        The result is (batch, 2 x channel + 2, row, column).
        """
        rays = (F.pad(features, (1, 0), value=1.0) * weights[..., None]).flatten(1, 3)
        if self.training:  # The gather's gradient is slow, and the dense matrix would be too large to export.
            dense = rays.new_zeros(len(self.index), 2, rays.shape[1])
            dense.scatter_add_(2, self.index[:, None].expand_as(self.moments).long(), self.moments)
            sums = torch.einsum("cmr,brf->bcmf", dense, rays)
        else:
            sums = self.moments @ rays.index_select(1, self.index.flatten()).unflatten(1, self.index.shape)
        return (sums / (sums[:, :, :1, :1] + 0.1)).flatten(2).transpose(1, 2).unflatten(2, self.shape)

    def shares(self, weights: Tensor) -> Tensor:
        """Turn weights (batch, probe, source) into each probe's fraction of the rays, (batch, probe, row, column)."""
        rays = (weights[:, :, None] @ self.reach)[:, :, 0] + 1e-3
        return (rays / rays.sum(1, keepdim=True)).unflatten(2, self.shape)
