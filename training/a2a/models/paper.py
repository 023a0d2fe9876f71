"""A2A as published: complex encoders for anatomy and for noise, and one decoder. Sub-apertures are the channels."""

import copy
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usct_edge.training.a2a.models.complex_layers import TIE, ComplexConv, ModReLU, max_pool, modulus, padded

WIDTHS = 16, 32, 64  # complex channels

Block = Callable[[int, int], nn.Module]


def block(inputs: int, outputs: int) -> nn.Module:
    """Return two complex 3 x 3 convolutions, each followed by modReLU. The arguments count complex channels."""
    return nn.Sequential(
        ComplexConv(inputs, outputs), ModReLU(2 * outputs), ComplexConv(outputs, outputs), ModReLU(2 * outputs)
    )


class Encoder(nn.Module):
    """A complex encoder with one block for each of WIDTHS, and max pooling between the blocks."""

    def __init__(self, apertures: int, block: Block, tie: float) -> None:
        super().__init__()
        self.tie = tie
        self.levels = nn.ModuleList(block(*pair) for pair in pairwise((apertures, *WIDTHS)))

    def forward(self, x: Tensor) -> list[Tensor]:
        """Encode (batch, 2 N, H, W), and return the features at full, half and quarter resolution."""
        pyramid: list[Tensor] = []
        for level in self.levels:
            pyramid.append(level(max_pool(pyramid[-1], self.tie) if pyramid else x))
        return pyramid


class Decoder(nn.Module):
    """A complex decoder whose skip connections are summed."""

    def __init__(self, apertures: int, block: Block) -> None:
        super().__init__()
        steps = list(pairwise(reversed(WIDTHS)))
        self.narrow = nn.ModuleList(ComplexConv(*step) for step in steps)
        self.levels = nn.ModuleList(block(width, width) for _, width in steps)
        self.head = ComplexConv(WIDTHS[0], apertures, 1)

    def forward(self, pyramid: list[Tensor]) -> Tensor:
        """Decode an `Encoder`'s feature pyramid to (batch, 2 N, H, W)."""
        x = pyramid[-1]
        for narrow, level, skip in zip(self.narrow, self.levels, pyramid[-2::-1], strict=True):
            x = level(F.interpolate(narrow(x), scale_factor=2.0) + skip)
        return self.head(x)


class PaperA2A(nn.Module):
    """The `paper` denoiser, for a fixed number of sub-apertures. The paper does not specify the `block`."""

    input_rms = 1.0

    def __init__(self, apertures: int, block: Block = block, tie: float = TIE) -> None:
        super().__init__()
        self.apertures = apertures
        self.anatomy = Encoder(apertures, block, tie)
        self.decoder = Decoder(apertures, block)
        self.noise = Encoder(apertures, block, tie)
        # No loss sets the output's scale when only the anatomy is decoded, so the fit matches it to the input's scale.
        self.level = nn.Buffer(torch.ones(1))

    def forward(self, iq: Tensor) -> dict[str, Tensor]:
        """Denoise IQ (N, H, W, 2) by the anatomy branch alone. Return `denoised` (same shape) and mean `power` (1,)."""
        _, height, width, _ = iq.shape
        x, power = self.channels(iq)
        decoded = self.decoder(self.anatomy(x)).narrow(2, 0, height).narrow(3, 0, width)
        shown = iq.abs().amax((0, 3), keepdim=True) > 0
        denoised = decoded.reshape(-1, 2, height, width).permute(0, 2, 3, 1)
        return {"denoised": denoised * (shown * (self.level * power.sqrt() / self.input_rms)), "power": power}

    def channels(self, iq: Tensor) -> tuple[Tensor, Tensor]:
        """Return IQ (N, H, W, 2) as normalised, padded encoder input (1, 2 N, H', W'), and its mean power (1,)."""
        power = 2 * iq.square().mean().reshape(1)
        x = iq.permute(0, 3, 1, 2).reshape(1, 2 * self.apertures, iq.shape[1], iq.shape[2])
        return padded(x * (self.input_rms / power.sqrt()), 2 ** len(WIDTHS[1:])), power

    def frozen(self) -> "PaperA2A":
        """Return a copy without the noise encoder, which inference does not use."""
        network = copy.deepcopy(self)
        del network.noise
        return network


def swap_loss(decoded: Tensor, target: Tensor, counted: Tensor) -> Tensor:
    """Return the squared error of the complex values plus that of their moduli, averaged over the `counted` pixels.

    `decoded` and `target` are (batch, 2 N, H, W), and `counted` is a mask (H, W). The result is summed over the batch.
    """
    error = 2 * (decoded - target).square().mean(1) + (modulus(decoded) - modulus(target)).square().mean(1)
    return (error * counted).sum() / counted.sum()


def contrastive_loss(anatomy: list[Tensor], noise: list[Tensor]) -> Tensor:
    """Return the contrastive loss, summed over the levels of the anatomy and noise pyramids.

    Each level is real, (2, channel, H, W), for the two orders of the sub-apertures. Each channel is one embedding.
    """
    total = anatomy[0].new_zeros(())
    for levels in zip(anatomy, noise, strict=True):
        (a1, a2), (n1, n2) = (F.normalize(level.flatten(2), dim=2) for level in levels)
        cosines = torch.stack([(one * other).sum(1) for one, other in ((a1, a2), (n1, n2), (a1, n1), (a2, n2))])
        total = total - cosines.log_softmax(0)[0].mean()
    return total
