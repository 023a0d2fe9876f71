"""The `edge` model's U-Net, which turns migrated echoes and back-projected arrivals into a map."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usct_edge.runtime.models.mux.geometry import FASTEST_M_S, SLOWEST_M_S, TISSUE_M_S
from usct_edge.training.mux.models.base import Tables
from usct_edge.training.mux.models.delay_and_sum import LAGS
from usct_edge.training.mux.models.diffraction import TILTS
from usct_edge.training.mux.models.layout import Layout, centres, interpolation
from usct_edge.training.mux.models.migration import BANDS, SHALLOW_BANDS
from usct_edge.training.mux.models.uncertainty import Uncertainty
from usct_edge.training.shared.layers import Residual, convolution

WIDTHS = 32, 48, 80, 112  # multiples of 16, the channel block size of CPU and GPU kernels
SURFACE_CHANNELS = WIDTHS[0]
RAY_CHANNELS = 15
# These filters give an echo's slope and curvature within its cell. They reject the direct wave's slow tail, which
# saturates the echoes near the probe. They also pass higher frequencies, which determine an echo's sign.
DETAIL = (-1.5, -0.5, 0.5, 1.5), (3.0, -3.0, -3.0, 3.0)
SHALLOW_DETAIL = (0.25, 0.25, 0.25, 0.25), (-0.75, -0.25, 0.25, 0.75), (1.0, -1.0, -1.0, 1.0), (-1.5, 4.5, -4.5, 1.5)


class Inputs(NamedTuple):
    """The U-Net's inputs. The first three are (batch x probe, channel, row, column), with depth from each probe."""

    echoes: Tensor
    fold: Tensor  # the coverage of each band of echoes
    shallow: Tensor
    diffraction: Tensor  # (batch, probe, tilt, lag, row / 2, column / 2)
    noise: Tensor  # (batch, probe)
    surface: Tensor  # (batch, probe, group, channel)
    rays: Tensor  # (batch, channel, row / 2, column / 2)


def _unfold_pixels(x: Tensor) -> Tensor:
    """Apply `pixel_shuffle` by 2 as two transposes, which is three times as fast in ONNX Runtime."""
    batch, channels, rows, columns = x.shape
    x = x.reshape(-1, 2, rows * columns).transpose(1, 2).reshape(-1, 2, rows, 2 * columns).transpose(1, 2)
    return x.reshape(batch, channels // 4, 2 * rows, 2 * columns)


def _mix_channels(matrix: Tensor, images: Tensor) -> Tensor:
    """Apply a fixed (output, input) matrix to the channels."""
    return (matrix @ images.flatten(2)).unflatten(2, images.shape[2:])


def _zero_convolution(inputs: int, outputs: int) -> nn.Conv2d:
    """Return a zero-initialised convolution. It adds nothing until trained, so checkpoints without it stay valid."""
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


class Up(nn.Module):
    """A decoder stage with a skip connection. Each column also gets its own mean, as a transmitted wave measures it."""

    def __init__(self, coarse: int, fine: int) -> None:
        super().__init__()
        self.narrow, self.column = nn.Conv2d(coarse, fine, 1), nn.Conv2d(coarse, fine, 1, bias=False)
        self.block = Residual(fine)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        """Upsample `coarse` by 2 and merge it into `fine`. Both are (batch, channel, row, column)."""
        coarse = self.narrow(coarse) + self.column(coarse.mean(2, keepdim=True))
        return self.block(fine + F.interpolate(coarse, scale_factor=2.0)[:, :, : fine.shape[2], : fine.shape[3]])


class UNet(Tables):
    """Merges both probes' images and the ray features, and predicts soft tissue, bone and the uncertainty."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        geometry = layout.geometry
        w0, w1, w2, w3 = WIDTHS
        self.rows, self.echo_rows = layout.rows, layout.echo_rows
        self.top = geometry.probes.index(geometry.top_probe)
        self.first = convolution(BANDS * (LAGS + 1) + 2, w0, relu=False)
        self.detail = _zero_convolution(BANDS * len(DETAIL) + 4, w0)
        self.shallow = nn.Sequential(convolution(SHALLOW_BANDS * LAGS, w0), _zero_convolution(w0, w0))
        self.diffraction = _zero_convolution(TILTS * LAGS + 4, w1)
        self.second = convolution(w0, w0)
        self.down1 = convolution(w0, w1, 2)
        self.place1, self.place0 = nn.Conv2d(2 * w1, 2 * w1, 1, groups=2), nn.Conv2d(2 * w0, 2 * w0, 1, groups=2)
        self.rays = nn.Conv2d(2 * RAY_CHANNELS + 4, w1, 1)
        self.level1 = Residual(w1)
        self.level2 = nn.Sequential(convolution(w1, w2, 2), Residual(w2))
        self.level3 = nn.Sequential(convolution(w2, w3, 2), Residual(w3))
        self.up2, self.up1 = Up(w3, w2), Up(w2, w1)
        self.coarse = nn.Conv2d(w1, 1, 1)
        self.narrow = nn.Conv2d(w1, 4 * w0, 1)
        self.level0 = nn.Sequential(Residual(w0), convolution(w0, w0))
        self.head = nn.Conv2d(w0, 3 * 4, 1)
        self.uncertainty = Uncertainty(w0, 4)

        self.to_detail = self.table(np.pad(np.kron(np.eye(BANDS), DETAIL), ((0, 4), (0, 0))))
        self.to_shallow = self.table(np.kron(np.eye(SHALLOW_BANDS), SHALLOW_DETAIL))
        depth = np.arange(layout.echo_rows)[:, None] + 0.5
        self.depth = self.table(np.broadcast_to(np.log(depth) - 3, (1, 1, layout.echo_rows, layout.columns)))
        self.fading = self.table(np.exp(-depth / np.geomspace(1.5, 20, w0)[:, None, None]))
        x_mm = centres(geometry.width_mm, layout.columns)
        self.to_columns = self.table(interpolation(x_mm, layout.group_x_mm))
        axes = np.linspace(-1, 1, layout.rows // 2), np.linspace(-1, 1, layout.columns // 2)
        self.position = self.table(np.array(np.meshgrid(*axes, indexing="ij"))[None])

        # Migration places a cell's echo at the cumulative sum of relative slowness between the probe and that cell.
        from_coarse = interpolation(centres(1, layout.rows), centres(1, layout.rows // 2)).T
        above = (np.tri(layout.rows) - np.eye(layout.rows) / 2)[: layout.echo_rows] @ from_coarse
        self.delay = self.table(np.stack([above, above[:, ::-1]] if self.top == 0 else [above[:, ::-1], above]))
        sideways = np.exp(
            -0.5 * ((centres(layout.columns, layout.columns // 2)[:, None] - x_mm / x_mm[0] / 2) / 4) ** 2
        )
        self.sideways = self.table(sideways / sideways.sum(0))
        self.grid_x = self.table(centres(2, layout.columns) - 1)

        self.to_pixels = self.table(interpolation(np.linspace(0, 1, geometry.columns), centres(1, 2 * layout.columns)))
        row = np.interp(np.linspace(0, 1, geometry.rows), centres(1, 2 * layout.rows), np.arange(2 * layout.rows))
        self.row_above, self.row_below = self.table(np.floor(row), torch.int64), self.table(np.ceil(row), torch.int64)
        self.row_share = self.table(row[:, None] % 1)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        """Return `sos` and `uncertainty_m_s`, both (batch, rows, columns) in m/s, and the `drive` for the routing.

        In training, return `sos` and the separate heads instead, on a grid of half cells.
        """
        echoes, fold, shallow, diffraction, noise, surface, rays = inputs
        context = [item.expand_as(fold[:, :1]) for item in (self.depth, noise.reshape(-1, 1, 1, 1))]
        with torch.autocast(echoes.device.type, enabled=False):
            detail, shallow = _mix_channels(self.to_detail, echoes), _mix_channels(self.to_shallow, shallow)
        # Bone echoes are ten times those of soft tissue.
        near = self.first(torch.cat([torch.tanh(echoes), fold, *context], 1)) + self.detail(torch.tanh(detail))
        near = near + F.pad(self.shallow(torch.tanh(shallow)), (0, 0, 0, near.shape[2] - shallow.shape[2]))
        surface = surface.flatten(0, 1).transpose(1, 2) @ self.to_columns
        near = self.second(F.relu(near + surface[:, :, None] * self.fading.to(surface.dtype)))

        position = self.position.expand(len(rays), -1, -1, -1)
        # The two probes see the same scattering, from opposite ends.
        diffraction = (diffraction[:, self.top] + diffraction[:, 1 - self.top].flip(1, 3)).flatten(1, 2)
        diffraction = torch.cat([torch.tanh(diffraction), position, position * position], 1)
        rays = self.rays(torch.cat([rays, position], 1)) + self.diffraction(diffraction)
        sides = self._place(self.down1(near), self.place1, self.rows // 2)
        level1 = self.level1(sides[0] + sides[1] + rays)
        level2 = self.level2(level1)
        level1 = self.up1(self.up2(self.level3(level2), level2), level1)
        with torch.autocast(echoes.device.type, enabled=False):
            coarse = TISSUE_M_S + 100 * self.coarse(level1.float())
            near = self._undo_migration_speed(near.float(), coarse.detach())
        fine = self._place(near, self.place0, self.rows)
        level0 = self.level0(fine[0] + fine[1] + _unfold_pixels(self.narrow(level1)))
        log_uncertainty = self.uncertainty(level0)
        with torch.autocast(echoes.device.type, enabled=False):
            maps = _unfold_pixels(torch.cat([self.head(level0.float()), log_uncertainty], 1))
            if not self.training:
                maps = maps @ self.to_pixels
                above = maps.index_select(2, self.row_above)
                maps = above + self.row_share * (maps.index_select(2, self.row_below) - above)
            soft, bone, bone_logit = TISSUE_M_S + 100 * maps[:, 0], 3200 + 500 * maps[:, 1], 3 * maps[:, 2] - 4
            sos = (soft + (bone_logit / 2 + 0.5).clamp(0, 1) * (bone - soft)).clamp(SLOWEST_M_S, FASTEST_M_S)
        if self.training:
            heads = {"soft": soft, "bone": bone, "bone_logit": bone_logit, "coarse": coarse[:, 0]}
            return {"sos": sos, "log_uncertainty": maps[:, 3], **heads}
        # The drive is the feature magnitude that each probe's echoes, and the rays, add to each cell where they merge.
        drive = torch.stack([part.abs().sum(1) for part in (*sides, rays)], 1)
        return {"sos": sos, "uncertainty_m_s": self.uncertainty.in_m_s(maps[:, 3]), "drive": drive}

    def _undo_migration_speed(self, near: Tensor, coarse: Tensor) -> Tensor:
        """Move echo features to their true depth under the coarse map: in fat they were placed 5% too deep."""
        apparent = self.delay @ (TISSUE_M_S / coarse.clamp(1350, 1800) @ self.sideways)
        grid_z = apparent.flatten(0, 1) * (2 / self.echo_rows) - 1
        return F.grid_sample(near, torch.stack([self.grid_x.expand_as(grid_z), grid_z], 3), align_corners=False)

    def _place(self, features: Tensor, mix: nn.Conv2d, rows: int) -> list[Tensor]:
        """Apply each probe's half of the convolution `mix` to its features, and return them on the map's rows."""
        assert mix.bias is not None
        sides = []
        for probe in (0, 1):
            weight, bias = (values.unflatten(0, (2, -1))[probe] for values in (mix.weight, mix.bias))
            side = F.conv2d(features.unflatten(0, (-1, 2))[:, probe], weight, bias)
            side = F.pad(side, (0, 0, 0, rows - side.shape[2]))
            sides.append(side if probe == self.top else side.flip(2))
        return sides
