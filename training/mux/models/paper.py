"""MUX-USCT as published. docs/models.md lists the choices that the paper leaves open."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usct_edge.runtime.models.mux.geometry import FASTEST_M_S, SLOWEST_M_S, TISSUE_M_S, Geometry
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.tuning import DEFAULT, Tuning
from usct_edge.training.mux.models.uncertainty import Uncertainty
from usct_edge.training.shared.layers import Residual, convolution

WIDTH = 384  # d
REGIONS = 5  # M, the tokens of each path
STEM_STRIDE = 64, 32  # in time and in receivers
UPSAMPLING = 256, 128, 64, 32  # channels after each doubling


def attend(queries: Tensor, keys: Tensor, prior: Tensor | None = None) -> Tensor:
    """Return attention weights (..., query, key) for queries (..., query, d) and keys (..., key, d).

    `prior` is added to the scores before the softmax.
    """
    scores = queries @ keys.transpose(-1, -2) / math.sqrt(keys.shape[-1])
    return torch.softmax(scores if prior is None else scores + prior, -1)


def _embedding(*shape: int, scale: float = 0.5) -> nn.Parameter:
    return nn.Parameter(scale * torch.randn(*shape, WIDTH))


def _feed_forward() -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


class Attention(nn.Module):
    """The key and value projections of an attention layer whose queries are learned parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.key, self.value = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)


class SelfAttention(nn.Module):
    """A pre-norm transformer layer: multi-head self-attention, then a feed-forward network."""

    def __init__(self, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = _feed_forward()

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the updated tokens. The input and the output are both (batch, token, d)."""
        queries, keys, values = self.project(tokens).unflatten(2, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        tokens = tokens + self.merge((attend(queries, keys) @ values).transpose(1, 2).flatten(2))
        return tokens + self.feed_forward(tokens)


class PaperMux(Network):
    """The `paper` preset: a convolutional stem, attention over transducers, time and paths, and a decoder."""

    def __init__(self, geometry: Geometry, tuning: Tuning = DEFAULT) -> None:
        super().__init__(geometry, tuning)
        paths, _, samples, receivers = geometry.frame_shape
        steps, columns = math.ceil(samples / STEM_STRIDE[0]), math.ceil(receivers / STEM_STRIDE[1])
        self.grid = tuple(math.ceil(n / 2 ** len(UPSAMPLING)) for n in (geometry.rows, geometry.columns))
        self.stem = nn.Sequential(
            nn.Conv2d(1, 16, (9, 3), (4, 2), (4, 1), bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            *(convolution(inputs, 2 * inputs, 2) for inputs in (16, 32, 64, 128)),
            Residual(256),
        )
        self.to_steps = nn.Sequential(nn.Linear(256 * columns, WIDTH), nn.LayerNorm(WIDTH))
        self.source_position = _embedding(geometry.frame_shape[1], 1, scale=0.1)
        self.time_position = _embedding(steps, scale=0.1)
        self.transducer_query = _embedding(1)
        self.transducers = Attention()
        self.region_queries = _embedding(REGIONS)
        self.regions = Attention()
        # Each region starts on its own stretch of the record.
        apart = torch.linspace(0, REGIONS - 1, steps) - torch.arange(REGIONS)[:, None]
        self.region_prior = nn.Parameter(-2 * apart**2)
        self.token_norm = nn.BatchNorm1d(paths * REGIONS * WIDTH)
        self.token_position = _embedding(paths, REGIONS)
        self.across_paths = nn.Sequential(SelfAttention(), nn.LayerNorm(WIDTH))
        self.pixel_queries = _embedding(math.prod(self.grid), scale=2.0)
        self.pixels = Attention()
        self.pixel_position = _embedding(math.prod(self.grid), scale=0.05)
        self.feed_forward = _feed_forward()
        self.refine = nn.Sequential(*(Residual(WIDTH) for _ in range(3)))
        widths = zip((WIDTH, *UPSAMPLING), UPSAMPLING, strict=False)
        self.upsample = nn.ModuleList(nn.Sequential(convolution(a, b), Residual(b)) for a, b in widths)
        self.head = nn.Conv2d(UPSAMPLING[-1], 1, 3, padding=1)
        self.spread = Uncertainty(UPSAMPLING[-1], width=16)

    @property
    def uncertainty(self) -> Uncertainty:
        return self.spread

    def loss(self, outputs: dict[str, Tensor], truth: Tensor) -> Tensor:
        """Return the L1 loss of the map plus a tenth of the uncertainty head's loss."""
        uncertainty_loss = self.spread.loss(outputs["log_uncertainty"], outputs["sos"] - truth)
        return super().loss(outputs, truth) + 0.1 * uncertainty_loss.mean()

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        """Return the outputs for raw frames (batch, path, source, time, receiver).

        They are `sos` (batch, rows, columns) in m/s, `attention` (batch, path, source), `routing`
        (batch, path, region, row, column), and `uncertainty_m_s`, which in training is replaced by `log_uncertainty`.
        """
        frames = frames - frames.mean(3, keepdim=True)  # This removes the ADC offsets.
        flat = frames.flatten(1)
        frames = frames * (flat.amax(1) + flat.amin(1)).sign().reshape(-1, 1, 1, 1, 1)  # The peak becomes positive.
        magnitude = frames.abs()
        shot_level = magnitude.mean((3, 4))
        # Each path is scaled on its own, then compressed as OpenPros's baselines do, so that weak echoes count.
        scale = 100 / shot_level.mean(2).clamp(min=1e-30)
        shots = (torch.log1p(magnitude * scale[..., None, None, None]) * frames.sign()).flatten(0, 2)[:, None]
        steps = self.to_steps(self.stem(shots).transpose(1, 2).flatten(2)).unflatten(0, frames.shape[:3])
        steps = steps + self.source_position  # (batch, path, source, step, d)

        attention = self.select(steps, silent=shot_level == 0)
        steps = self.transducers.value((attention[..., None, None] * steps).sum(2)) + self.time_position
        tokens = attend(self.region_queries, self.regions.key(steps), self.region_prior) @ self.regions.value(steps)
        # What all scans share, such as the direct wave, would otherwise dwarf what tells them apart.
        tokens = self.token_norm(tokens.flatten(1)).reshape(tokens.shape)
        tokens = self.across_paths((tokens + self.token_position).flatten(1, 2))

        routing = self.route(tokens)  # (batch, pixel, token)
        pixels = self.pixel_position + routing @ self.pixels.value(tokens)
        image = self.refine((pixels + self.feed_forward(pixels)).transpose(1, 2).unflatten(2, self.grid))
        for stage in self.upsample:
            image = stage(F.interpolate(image, scale_factor=2.0))
        with torch.autocast(frames.device.type, enabled=False):
            sos = TISSUE_M_S + 200 * self.head(image.float())[:, 0, : self.geometry.rows, : self.geometry.columns]
        # The paper has no uncertainty head, so its gradient is kept out of the rest of the network.
        log_uncertainty = self.spread(image.detach())[:, 0, : self.geometry.rows, : self.geometry.columns]
        maps = {"sos": sos, "log_uncertainty": log_uncertainty}
        if not self.training:
            maps = {"sos": sos.clamp(SLOWEST_M_S, FASTEST_M_S), "uncertainty_m_s": self.spread.in_m_s(log_uncertainty)}
        return {
            **maps,
            "attention": attention,
            "routing": routing.transpose(1, 2).reshape(len(frames), -1, REGIONS, *self.grid),
        }

    def select(self, steps: Tensor, silent: Tensor) -> Tensor:
        """Return the transducer attention (batch, path, source) for steps (batch, path, source, step, d): equation 1.

        A `silent` shot gets no weight. It is all zeros, which is how the runtime removes a failed element.
        """
        scores = self.transducers.key(steps.mean(3)) @ self.transducer_query[0] / math.sqrt(WIDTH)
        return torch.softmax(scores - 100 * silent.float(), 2)

    def route(self, tokens: Tensor) -> Tensor:
        """Return each pixel's attention (batch, pixel, token) over the tokens (batch, token, d): equation 2."""
        return attend(self.pixel_queries, self.pixels.key(tokens))
