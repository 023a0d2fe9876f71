"""MUX-USCT for carts: the geometry is built in, and a small U-Net learns only what it leaves open.

    frame -> low-band blocks -> element readings -> attention over transmitters
          -> migrated echoes, forward scattering and back-projected first arrivals -> U-Net -> map and uncertainty

Frames go in raw, at any overall gain. Scaling, filtering or muting them first degrades the map.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usct_edge.runtime.models.mux.geometry import SOFT_TISSUE_BELOW_M_S, Geometry
from usct_edge.training.mux.models.arrivals import BackProjector, Picker
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.blocks import Blocks, Coefficients
from usct_edge.training.mux.models.diffraction import Diffraction
from usct_edge.training.mux.models.features import Features
from usct_edge.training.mux.models.layout import Layout, centres
from usct_edge.training.mux.models.meter import Meter, Readings, weighted_mean
from usct_edge.training.mux.models.migration import Migration
from usct_edge.training.mux.models.tuning import DEFAULT, Tuning
from usct_edge.training.mux.models.uncertainty import Uncertainty
from usct_edge.training.mux.models.unet import RAY_CHANNELS, SURFACE_CHANNELS, Inputs, UNet

TRACE_FEATURES = 12
NEAR_SHARE, NEAR_WEIGHT = 1 / 3, 2.0  # The prostate lies in this fraction of the depth, where errors count more.


class TransmitterAttention(nn.Module):
    """The MUX stage: a learned query weights the live transmitters of each path."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.keys = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width))
        self.query = nn.Parameter(torch.randn(width))

    def forward(self, statistics: Tensor, live: Tensor) -> Tensor:
        """Return weights (batch, path, source) that sum to 1 over sources.

        `statistics` is (batch, path, source, 4), and `live` is a (batch, path, source) mask of ones and zeros.
        """
        scores = self.keys(statistics) @ self.query / math.sqrt(len(self.query))
        return torch.softmax(scores + (live - 1) * 100, 2)


class EdgeMux(Network):
    """The `edge` preset: fixed imaging stages that are built from the geometry, followed by a U-Net."""

    learning_rate = 3e-3
    trains_with_faults = True
    orthogonal_updates = True

    def __init__(self, geometry: Geometry, tuning: Tuning = DEFAULT) -> None:
        super().__init__(geometry, tuning)
        layout = Layout(geometry)
        self.blocks = Blocks(geometry, tuning)
        self.meter = Meter(self.blocks)
        self.picker = Picker(self.blocks, layout)
        self.migration = Migration(self.blocks, layout)
        self.diffraction = Diffraction(self.picker, layout, tuning)
        self.projector = BackProjector(layout)
        self.attention = TransmitterAttention()
        self.surface_features, self.ray_features = (
            _receiver_convolutions(SURFACE_CHANNELS),
            _receiver_convolutions(RAY_CHANNELS),
        )
        self.unet = UNet(layout)

        # Inside the model, paths are ordered as the two probes' echoes, then their transmissions.
        order = geometry.echo_paths + geometry.through_paths
        self.order, self.reorder = self.table(order, torch.int64), self.table(np.argsort(order), torch.int64)
        self.listeners = self.table(geometry.listens, torch.int64)
        self.constant = self.table(np.tile(np.eye(self.blocks.rank)[:1], self.blocks.count))
        self.pooling = self.table(layout.pooling)
        offset_wavelengths = abs(layout.offset_mm) / geometry.wavelength_mm
        self.trust = self.table(offset_wavelengths / (offset_wavelengths**2 + 16) + 1e-3)
        self.offsets = self.table(layout.offset_mm / geometry.width_mm)
        self.per_distance = self.table(
            np.stack([15 / (offset_wavelengths + 3)] * 2 + [np.full_like(offset_wavelengths, 0.4)] * 2)[..., None]
        )
        self.crosses = self.table(np.array([[0.0], [0.0], [1.0], [1.0]]))
        emphasis = np.where(centres(1, 2 * layout.rows) < NEAR_SHARE, NEAR_WEIGHT, 1.0)[:, None]
        self.emphasis = self.table(emphasis / emphasis.mean())

    @property
    def uncertainty(self) -> Uncertainty:
        return self.unet.uncertainty

    def forward(self, frames: Tensor | Features) -> dict[str, Tensor]:
        """Return the outputs for raw frames (batch, path, source, time, receiver), or for features from `prepare`.

        In eval mode they are `sos` and `uncertainty_m_s`, both (batch, rows, columns) in m/s, and `routing`. In
        training they are the U-Net's heads. Raw frames also give `attention` (batch, path, source) and the element
        readings.
        """
        if isinstance(frames, Features):
            return self._predict(frames)
        # Echoes lie 90 dB below the direct wave, so everything before the U-Net stays in FP32.
        with torch.autocast(frames.device.type, enabled=False):
            features, readings = self.prepare(self.blocks(frames))
        attention = features.weights.index_select(1, self.reorder) / features.weights.shape[2]
        return {**self._predict(features), "attention": attention, **readings._asdict()}

    def prepare(self, coefficients: Coefficients) -> tuple[Features, Readings]:
        """Run the fixed stages and the attention on compressed frames. Return the features and the element readings."""
        readings = self.meter(coefficients)
        traces, coverage = self._pool(coefficients, readings)
        attention, quality = self._attend(readings)
        weights = attention * attention.shape[2]
        delays, log_energy, skew, wave, pulse = self.picker(traces)
        # Each shot is scaled by its own direct wave, which cancels coupling loss, gain and polarity exactly.
        log_gain = weighted_mean(log_energy[:, :2], self.trust * (coverage[:, :2] + 1e-6), 2)[:, :, None]
        polarity = skew[:, :2].sum(2, keepdim=True).sign()
        scale = weights[:, :2, None] * torch.exp(-0.5 * log_gain) * polarity
        echoes, shallow = self.migration(traces[:, :2] * scale[..., None, None], weights[:, :2])
        rays = weights[:, 2:, None] * coverage[:, 2:]
        diffraction = self.diffraction(wave[:, 2:], pulse[:, 2:], polarity.expand_as(rays), rays, weights[:, 2:])
        log_energy = log_energy - log_gain.repeat(1, 2, 1, 1)
        return Features(echoes, shallow, diffraction, delays, log_energy, coverage, quality, weights), readings

    def _predict(self, features: Features) -> dict[str, Tensor]:
        echoes, shallow, diffraction, delays, log_energy, coverage, quality, weights = features
        with torch.autocast(weights.device.type, enabled=False):
            arrival_features = self._arrival_features(delays, log_energy, coverage, quality)
            ray_weights = weights[:, :, None] * coverage
            rays = self.projector(_per_shot(self.ray_features, arrival_features[:, 2:]), ray_weights[:, 2:])
            surface_weights = (ray_weights[:, :2] * self.trust + 1e-6)[..., None]
            surface = weighted_mean(_per_shot(self.surface_features, arrival_features[:, :2]), surface_weights, 3)
            noise = (weights * quality).mean(2)[:, :2]
            fold = self.migration.deep.coverage(weights[:, :2]).flatten(0, 1)
        echoes, shallow = (images.flatten(2, 3).flatten(0, 1) for images in (echoes, shallow))
        outputs = self.unet(Inputs(echoes, fold, shallow, diffraction, noise, surface, rays))
        if not self.training:
            drive = outputs.pop("drive").float()
            drive = torch.cat([drive[:, :2], drive[:, 2:] * self.projector.shares(weights[:, 2:])], 1) + 1e-6
            outputs["routing"] = (drive / drive.sum(1, keepdim=True)).index_select(1, self.reorder)[:, :, None]
        return outputs

    def loss(self, outputs: dict[str, Tensor], truth: Tensor) -> Tensor:
        """Return the weighted sum of the heads' losses against the true maps (batch, rows, columns) in m/s.

        The truth is resampled to the heads' grid, which has a quarter of the pixels.
        """
        is_bone = (truth >= SOFT_TISSUE_BELOW_M_S).float()
        soft_truth = truth.clamp(max=SOFT_TISSUE_BELOW_M_S)
        bone, soft_truth, truth = (_resampled(values, outputs["soft"]) for values in (is_bone, soft_truth, truth))
        error = (outputs["soft"] - soft_truth).abs() * (bone == 0)
        error = error + 0.05 * (outputs["bone"] - truth).abs() * (bone == 1)
        coarse = F.l1_loss(outputs["coarse"], F.avg_pool2d(soft_truth, 4))
        outline = F.binary_cross_entropy_with_logits(outputs["bone_logit"], bone)
        uncertainty_loss = self.uncertainty.loss(outputs["log_uncertainty"], outputs["sos"] - truth)
        return ((error * self.emphasis).mean() + 0.3 * coarse) / 100 + outline + 0.1 * uncertainty_loss.mean()

    def _pool(self, coefficients: Coefficients, readings: Readings) -> tuple[Tensor, Tensor]:
        """Pool live receivers into (batch, 4, group, source, block, rank), with coverage (batch, 4, group, 1)."""
        live = self.pooling * readings.live_receivers[:, :, None]
        coverage = live.sum(3, keepdim=True)
        makeup_gain = torch.exp(
            (-readings.receiver_level_db - self.tuning.level_scatter_db).clamp(0, 20) * (math.log(10) / 20)
        )
        makeup_gain = makeup_gain * torch.rsqrt(readings.power.clamp(min=1e-36))[:, None, None]
        pooling = (live * makeup_gain[:, :, None] / (coverage + 1e-3)).index_select(1, self.listeners)
        traces = (pooling @ coefficients.values.flatten(2, 4).transpose(2, 3)).unflatten(
            3, coefficients.values.shape[2:5]
        )
        offsets = (pooling @ coefficients.offset.transpose(2, 3)).reshape(-1, 1) * self.constant
        traces = (traces - offsets.reshape(traces.shape)).index_select(1, self.order)
        return traces, coverage.index_select(1, self.listeners[self.order])

    def _attend(self, readings: Readings) -> tuple[Tensor, Tensor]:
        """Return the attention, and each shot's SNR scaled to about -1 to 1. Both are (batch, 4, source)."""
        live = readings.live_transmitters.repeat(1, 2, 1)
        # Above 50 dB a reading reflects the anatomy's own echoes more than any noise.
        element = readings.transmitter_snr_db.clamp(10, 50).repeat(1, 2, 1) / 20 - 1.5
        shot = readings.shot_snr_db.index_select(1, self.order).clamp(0, 40) / 20 - 1
        behind_best = element - torch.where(live > 0, element, -1.0).amax(2, keepdim=True)
        statistics = torch.stack([element, shot, behind_best, self.crosses.expand_as(shot)], 3)
        return self.attention(statistics, live), shot

    def _arrival_features(self, delays: Tensor, log_energy: Tensor, coverage: Tensor, quality: Tensor) -> Tensor:
        """Return arrival features (batch, 4, group, source, TRACE_FEATURES), which are 0 where no receiver is live."""
        main = delays[..., 1:2]
        strength = (log_energy[..., None] / 2).clamp(-4, 2)
        values = torch.cat([main, strength], 4)
        present = (coverage > 0.1).float()[..., None]
        steps = (values[:, :, 1:] - values[:, :, :-1]) * present[:, :, 1:] * present[:, :, :-1]
        steps = F.pad(torch.tanh(steps * 3), (0, 0, 0, 0, 1, 1))
        shape = torch.tanh((torch.cat([delays[..., :1], delays[..., 2:]], 4) - main) / 3) * 3
        context = [item.expand_as(log_energy)[..., None] for item in (self.offsets, quality[:, :, None], coverage)]
        timing = (main * self.per_distance).clamp(-6, 4)
        return torch.cat([timing, strength, shape, steps[:, :, 1:], steps[:, :, :-1], *context], 4) * present


def _resampled(maps: Tensor, like: Tensor) -> Tensor:
    """Sample (batch, rows, columns) maps at the centres of another grid's cells, over the same extent."""
    z, x = ((torch.arange(size, device=maps.device) + 0.5) * (2 / size) - 1 for size in like.shape[1:])
    grid = torch.stack(torch.meshgrid(x, z, indexing="xy"), 2)
    # The batch is passed as channels, so that the interpolation weights are computed only once.
    return F.grid_sample(maps[None], grid[None], align_corners=True)[0]


def _receiver_convolutions(outputs: int, width: int = 32) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(TRACE_FEATURES, width, (5, 1), padding=(2, 0)),
        nn.ReLU(),
        nn.Conv2d(width, width, (5, 1), padding=(2, 0)),
        nn.ReLU(),
        nn.Conv2d(width, outputs, 1),
    )


def _per_shot(layers: nn.Module, features: Tensor) -> Tensor:
    """Run convolutions over (batch, probe, group, source, channel)."""
    return layers(features.flatten(0, 1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).unflatten(0, (-1, 2))
