"""The `edge` model's image network: from migrated echoes and back-projected arrivals to a map."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usct_edge.runtime.geometry import FASTEST_M_S, SLOWEST_M_S, TISSUE_M_S
from usct_edge.training.layers import Residual, convolution
from usct_edge.training.mux.models.base import Tables
from usct_edge.training.mux.models.layout import Layout, centres, interpolation
from usct_edge.training.mux.models.migration import BANDS, LAGS

WIDTHS = 32, 48, 80, 112  # multiples of 16, which CPU and GPU kernels both block by
SURFACE_CHANNELS = WIDTHS[0]
RAY_CHANNELS = 15


def _unfold_pixels(x: Tensor) -> Tensor:
    """`pixel_shuffle` by 2, as two moves of one axis each: three times as fast in ONNX Runtime."""
    batch, channels, rows, columns = x.shape
    x = x.reshape(-1, 2, rows * columns).transpose(1, 2).reshape(-1, 2, rows, 2 * columns).transpose(1, 2)
    return x.reshape(batch, channels // 4, 2 * rows, 2 * columns)


class Up(nn.Module):
    """Joins a coarser level to a finer one. Each column also sees its own mean, as a transmitted wave does."""

    def __init__(self, coarse: int, fine: int) -> None:
        super().__init__()
        self.narrow, self.column = nn.Conv2d(coarse, fine, 1), nn.Conv2d(coarse, fine, 1, bias=False)
        self.block = Residual(fine)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        coarse = self.narrow(coarse) + self.column(coarse.mean(2, keepdim=True))
        return self.block(fine + F.interpolate(coarse, scale_factor=2.0)[:, :, : fine.shape[2], : fine.shape[3]])


class UNet(Tables):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        geometry = layout.geometry
        w0, w1, w2, w3 = WIDTHS
        self.rows, self.echo_rows = layout.rows, layout.echo_rows
        self.top = geometry.probes.index(geometry.top_probe)
        self.first = convolution(BANDS * (LAGS + 1) + 2, w0, relu=False)
        self.second = convolution(w0, w0)
        self.down1 = convolution(w0, w1, 2)
        self.place1, self.place0 = nn.Conv2d(2 * w1, 2 * w1, 1, groups=2), nn.Conv2d(2 * w0, 2 * w0, 1, groups=2)
        self.rays = nn.Conv2d(2 * RAY_CHANNELS + 4, w1, 1)
        self.level1 = Residual(w1)
        self.level2 = nn.Sequential(convolution(w1, w2, 2), Residual(w2))
        self.level3 = nn.Sequential(convolution(w2, w3, 2), Residual(w3))
        self.up2, self.up1 = Up(w3, w2), Up(w2, w1)
        self.coarse, self.narrow = nn.Conv2d(w1, 1, 1), nn.Conv2d(w1, 4 * w0, 1)
        self.level0 = nn.Sequential(Residual(w0), convolution(w0, w0))
        self.head = nn.Conv2d(w0, 3 * 4, 1)

        depth = np.arange(layout.echo_rows)[:, None] + 0.5
        self.depth = self.table(np.broadcast_to(np.log(depth) - 3, (1, 1, layout.echo_rows, layout.columns)))
        self.fading = self.table(np.exp(-depth / np.geomspace(1.5, 20, w0)[:, None, None]))
        x_mm = centres(geometry.width_mm, layout.columns)
        self.to_columns = self.table(interpolation(x_mm, layout.group_x_mm))
        axes = np.linspace(-1, 1, layout.rows // 2), np.linspace(-1, 1, layout.columns // 2)
        self.position = self.table(np.array(np.meshgrid(*axes, indexing="ij"))[None])

        # A cell's echo was migrated to the running sum of relative slowness above it, seen from either probe.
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

    def forward(self, echoes: Tensor, fold: Tensor, noise: Tensor, surface: Tensor, rays: Tensor) -> dict[str, Tensor]:
        """`echoes` and `fold` are (batch x probe, channel, row, column) from each probe's face; `noise` is (batch,
        probe); `surface` is (batch, probe, group, channel); `rays` is (batch, channel, row / 2, column / 2)."""
        context = [item.expand_as(fold[:, :1]) for item in (self.depth, noise.reshape(-1, 1, 1, 1))]
        # Bone echoes are ten times those of soft tissue.
        near = self.first(torch.cat([torch.tanh(echoes), fold, *context], 1))
        surface = surface.flatten(0, 1).transpose(1, 2) @ self.to_columns
        near = self.second(F.relu(near + surface[:, :, None] * self.fading))

        rays = self.rays(torch.cat([rays, self.position.expand(len(rays), -1, -1, -1)], 1))
        sides = self._place(self.down1(near), self.place1, self.rows // 2)
        level1 = self.level1(sides[0] + sides[1] + rays)
        level2 = self.level2(level1)
        level1 = self.up1(self.up2(self.level3(level2), level2), level1)
        with torch.autocast(echoes.device.type, enabled=False):
            coarse = TISSUE_M_S + 100 * self.coarse(level1.float())
            near = self._undo_migration_speed(near.float(), coarse.detach())
        fine = self._place(near, self.place0, self.rows)
        level0 = self.level0(fine[0] + fine[1] + _unfold_pixels(self.narrow(level1)))
        with torch.autocast(echoes.device.type, enabled=False):
            maps = _unfold_pixels(self.head(level0.float())) @ self.to_pixels
            above = maps.index_select(2, self.row_above)
            maps = above + self.row_share * (maps.index_select(2, self.row_below) - above)
            soft, bone, bone_logit = TISSUE_M_S + 100 * maps[:, 0], 3200 + 500 * maps[:, 1], 3 * maps[:, 2] - 4
            sos = soft + (bone_logit / 2 + 0.5).clamp(0, 1) * (bone - soft)
        outputs = {"sos": sos.clamp(SLOWEST_M_S, FASTEST_M_S)}
        if self.training:
            return outputs | {"soft": soft, "bone": bone, "bone_logit": bone_logit, "coarse": coarse[:, 0]}
        # How strongly each probe's echoes, and the rays, drive each cell where the three are joined.
        return outputs | {"drive": torch.stack([part.abs().sum(1) for part in (*sides, rays)], 1)}

    def _undo_migration_speed(self, near: Tensor, coarse: Tensor) -> Tensor:
        """Move echo features to their true depth under the coarse map: in fat they were placed 5% too deep."""
        apparent = self.delay @ (TISSUE_M_S / coarse.clamp(1350, 1800) @ self.sideways)
        grid_z = apparent.flatten(0, 1) * (2 / self.echo_rows) - 1
        return F.grid_sample(near, torch.stack([self.grid_x.expand_as(grid_z), grid_z], 3), align_corners=False)

    def _place(self, features: Tensor, mix: nn.Module, rows: int) -> list[Tensor]:
        """Each probe's features on the map's rows, through that probe's own mix."""
        mixed = mix(features.reshape(-1, 2 * features.shape[1], *features.shape[2:]))
        sides = F.pad(mixed, (0, 0, 0, rows - features.shape[2])).chunk(2, 1)
        return [side if probe == self.top else side.flip(2) for probe, side in enumerate(sides)]
