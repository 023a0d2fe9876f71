"""A2A as published: two complex encoders, for anatomy and for noise, and one decoder. Apertures are its channels."""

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
    return nn.Sequential(
        ComplexConv(inputs, outputs), ModReLU(2 * outputs), ComplexConv(outputs, outputs), ModReLU(2 * outputs)
    )


class Encoder(nn.Module):
    def __init__(self, apertures: int, block: Block, tie: float) -> None:
        super().__init__()
        self.tie = tie
        self.levels = nn.ModuleList(block(*pair) for pair in pairwise((apertures, *WIDTHS)))

    def forward(self, x: Tensor) -> list[Tensor]:
        pyramid: list[Tensor] = []
        for level in self.levels:
            pyramid.append(level(max_pool(pyramid[-1], self.tie) if pyramid else x))
        return pyramid


class Decoder(nn.Module):
    def __init__(self, apertures: int, block: Block) -> None:
        super().__init__()
        steps = list(pairwise(reversed(WIDTHS)))
        self.narrow = nn.ModuleList(ComplexConv(*step) for step in steps)
        self.levels = nn.ModuleList(block(width, width) for _, width in steps)
        self.head = ComplexConv(WIDTHS[0], apertures, 1)

    def forward(self, pyramid: list[Tensor]) -> Tensor:
        x = pyramid[-1]
        for narrow, level, skip in zip(self.narrow, self.levels, pyramid[-2::-1], strict=True):
            x = level(F.interpolate(narrow(x), scale_factor=2.0) + skip)
        return self.head(x)


class PaperA2A(nn.Module):
    """The paper leaves the `block` open."""

    input_rms = 1.0

    def __init__(self, apertures: int, block: Block = block, tie: float = TIE) -> None:
        super().__init__()
        self.apertures, self.anatomy = apertures, Encoder(apertures, block, tie)
        self.decoder, self.noise = Decoder(apertures, block), Encoder(apertures, block, tie)
        # No loss sets the scale of what the anatomy alone decodes to, so it is matched to the input's after the fit.
        self.level = nn.Buffer(torch.ones(1))

    def forward(self, iq: Tensor) -> dict[str, Tensor]:
        """(N, H, W, 2) to the same, from the anatomy branch alone, and the frame's mean `power`."""
        _, height, width, _ = iq.shape
        x, power = self.channels(iq)
        decoded = self.decoder(self.anatomy(x)).narrow(2, 0, height).narrow(3, 0, width)
        shown = iq.abs().amax((0, 3), keepdim=True) > 0
        denoised = decoded.reshape(-1, 2, height, width).permute(0, 2, 3, 1)
        return {"denoised": denoised * (shown * (self.level * power.sqrt() / self.input_rms)), "power": power}

    def channels(self, iq: Tensor) -> tuple[Tensor, Tensor]:
        """The frame as the encoders take it, and its mean power."""
        power = 2 * iq.square().mean().reshape(1)
        x = iq.permute(0, 3, 1, 2).reshape(1, 2 * self.apertures, iq.shape[1], iq.shape[2])
        return padded(x * (self.input_rms / power.sqrt()), 2 ** len(WIDTHS[1:])), power

    def frozen(self) -> "PaperA2A":
        network = copy.deepcopy(self)
        del network.noise
        return network


def swap_loss(decoded: Tensor, target: Tensor, counted: Tensor) -> Tensor:
    """Coherent plus incoherent squared distance, over the pixels that are `counted`."""
    error = 2 * (decoded - target).square().mean(1) + (modulus(decoded) - modulus(target)).square().mean(1)
    return (error * counted).sum() / counted.sum()


def contrastive_loss(anatomy: list[Tensor], noise: list[Tensor]) -> Tensor:
    """Each level is real, (2, channel, H, W), for the two orders of the apertures. Each channel is one embedding."""
    total = anatomy[0].new_zeros(())
    for levels in zip(anatomy, noise, strict=True):
        (a1, a2), (n1, n2) = (F.normalize(level.flatten(2), dim=2) for level in levels)
        cosines = torch.stack([(one * other).sum(1) for one, other in ((a1, a2), (n1, n2), (a1, n1), (a2, n2))])
        total = total - cosines.log_softmax(0)[0].mean()
    return total
