"""The networks that MUX-USCT is measured against, written from their published descriptions."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usct_edge.runtime.models.mux.geometry import FASTEST_M_S, SLOWEST_M_S, TISSUE_M_S, Geometry
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.paper import PaperMux
from usct_edge.training.mux.simulation.faults import Faults

HALF_RANGE_M_S = (FASTEST_M_S - SLOWEST_M_S) / 2


def compress(frames: Tensor) -> Tensor:
    """OpenPros's preprocessing: a signed logarithm, scaled so that -0.25 to 0.45 becomes -1 to 1."""
    low, high = -math.log1p(0.25e5), math.log1p(0.45e5)
    x = frames.flatten(1, 2)
    return x.sign() * torch.log1p(x.abs() * 1e5) * (2 / (high - low)) - (high + low) / (high - low)


def activated(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.LeakyReLU(0.2))


def middle(image: Tensor, geometry: Geometry) -> Tensor:
    top, left = (image.shape[2] - geometry.rows) // 2, (image.shape[3] - geometry.columns) // 2
    return image[:, :, top : top + geometry.rows, left : left + geometry.columns]


class InversionNet(Network):
    """OpenPros's convolutional baseline: 20,447,515 parameters at its geometry."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry)
        paths, sources, samples, receivers = geometry.frame_shape
        layers = [
            nn.Conv2d(paths * sources, 64, (7, 1), (2, 1), (3, 0)),
            nn.Conv2d(64, 64, (3, 1), (2, 1), (1, 0)),
            nn.Conv2d(64, 64, (3, 1), 1, (1, 0)),
        ]
        for width in (64, 128, 128, 256, 256):
            layers += [nn.Conv2d(layers[-1].out_channels, width, 3, 2, 1), nn.Conv2d(width, width, 3, 1, 1)]
        layers.append(nn.Conv2d(256, 512, (math.ceil(samples / 128), math.ceil(receivers / 32))))
        seed = math.ceil(geometry.rows / 64), math.ceil(geometry.columns / 64)
        layers += [nn.ConvTranspose2d(512, 512, seed), nn.Conv2d(512, 512, 3, 1, 1)]
        for width in (256, 128, 64, 32, 16, 8):
            layers += [nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.Conv2d(width, width, 3, 1, 1)]
        self.body = nn.Sequential(*map(activated, layers))
        self.head = nn.Sequential(nn.Conv2d(8, 1, 3, 1, 1), nn.BatchNorm2d(1), nn.Tanh())
        # Starting at soft tissue, not mid-range, spares a short run most of its steps.
        nn.init.constant_(self.head[1].weight, 0.2)
        nn.init.constant_(self.head[1].bias, math.atanh((TISSUE_M_S - SLOWEST_M_S) / HALF_RANGE_M_S - 1))

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        return self.decode(compress(frames))

    def decode(self, compressed: Tensor) -> dict[str, Tensor]:
        image = middle(self.body(compressed), self.geometry)
        with torch.autocast(image.device.type, enabled=False):
            return {"sos": SLOWEST_M_S + HALF_RANGE_M_S * (1 + self.head(image.float())[:, 0])}


class VitInversion(Network):
    """Patches of 5 channels, half the record and 8 receivers; six transformer layers; a token mixer; upsampling."""

    def __init__(self, geometry: Geometry, width: int = 528) -> None:
        super().__init__(geometry)
        paths, sources, samples, receivers = geometry.frame_shape
        self.patches = paths * sources // 5, 2, receivers // 8
        self.grid = math.ceil(geometry.rows / 16), math.ceil(geometry.columns / 16)
        tokens = math.prod(self.patches)
        self.in_time, self.in_space = nn.Linear(samples // 2, width // 5), nn.Linear(width // 5 * 40, width)
        self.position = nn.Parameter(0.2 * torch.randn(tokens, width))
        layers = (
            nn.TransformerEncoderLayer(width, 11, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(6)
        )
        self.encoder = nn.Sequential(*layers, nn.LayerNorm(width))
        self.mixer = nn.Sequential(nn.Linear(tokens, tokens), nn.GELU(), nn.Linear(tokens, math.prod(self.grid)))
        stages: list[nn.Module] = [activated(nn.Conv2d(width, 512, 3, 1, 1))]
        for channels in (256, 128, 64, 32):
            stages += [nn.ConvTranspose2d(2 * channels, 2 * channels, 2, 2)]
            stages += [activated(nn.Conv2d(2 * channels, channels, 3, 1, 1))]
        self.decoder, self.head = nn.Sequential(*stages), nn.Conv2d(32, 1, 3, 1, 1)

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        groups, halves, columns = self.patches
        x = compress(frames)[:, : 5 * groups, : 2 * self.in_time.in_features, : 8 * columns]
        x = x.reshape(len(x), groups, 5, halves, -1, columns, 8).permute(0, 1, 3, 5, 2, 6, 4)
        tokens = self.in_space(F.gelu(self.in_time(x)).flatten(4)).flatten(1, 3) + self.position
        image = self.decoder(self.mixer(self.encoder(tokens).transpose(1, 2)).unflatten(2, self.grid))
        with torch.autocast(frames.device.type, enabled=False):
            return {"sos": TISSUE_M_S + 200 * self.head(middle(image, self.geometry).float())[:, 0]}


class WithoutTransducerAttention(PaperMux):
    def select(self, steps: Tensor, silent: Tensor) -> Tensor:
        return torch.full(silent.shape, 1 / silent.shape[2], device=silent.device)


class WithoutCrossAttention(PaperMux):
    def route(self, tokens: Tensor) -> Tensor:
        return tokens.new_full((len(tokens), len(self.pixel_queries), tokens.shape[1]), 1 / tokens.shape[1])


def fine_tuning_faults(geometry: Geometry, rng: np.random.Generator) -> Faults:
    """Inv-FT's: one to five of ten sources, at about 0 dB."""
    return Faults(noisy_sources=int(rng.integers(1, geometry.frame_shape[1] // 2 + 1)), element_snr_db=0.0)
