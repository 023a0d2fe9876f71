"""Complex arithmetic on real tensors, as ONNX and TensorRT have no complex type.

Feature maps are (batch, 2 x channel, H, W), with the channels ordered re, im, re, im.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCK = 8  # Pixels that the band filter computes at once: 16 real channels fill a CPU's vector registers.
TIE = 0.05  # The relative difference of power within which pooling blends. Rounding is magnified by its inverse.


def real_form(real: Tensor, imaginary: Tensor) -> Tensor:
    """Complex weights (out, in, ...) as the real ones (2 out, 2 in, ...) that do the same."""
    rows = torch.stack([real, -imaginary], 2), torch.stack([imaginary, real], 2)
    return torch.stack(rows, 1).flatten(0, 1).flatten(1, 2)


class ComplexConv(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int = 3) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, outputs, inputs, size, size) / (size * (2 * inputs) ** 0.5))
        self.bias = nn.Parameter(torch.zeros(2 * outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, real_form(*self.weight), self.bias, padding=self.weight.shape[-1] // 2)


def modulus(x: Tensor) -> Tensor:
    return x.unflatten(1, (-1, 2)).square().sum(2).clamp(min=1e-24).sqrt()


class ModReLU(nn.Module):
    """Takes a learned amount off the modulus, and keeps the phase. `channels` counts real ones."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.full((channels // 2, 1, 1), -0.1))

    def forward(self, x: Tensor) -> Tensor:
        size = modulus(x)
        return (x.unflatten(1, (-1, 2)) * ((size + self.bias).relu() / size.clamp(min=1e-6))[:, :, None]).flatten(1, 2)


def max_pool(x: Tensor, tie: float = TIE) -> Tensor:
    """Of each 2 x 2 pixels, the value of the largest modulus. H and W are even.

    Values that all but tie are blended. Rounding would otherwise choose between them, and back ends would disagree.
    """
    x = x.unflatten(1, (-1, 2))
    for axis in (3, 4):
        a, b = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
        first, second = (part.square().sum(2, keepdim=True) for part in (a.detach(), b.detach()))
        x = b + (a - b) * ((first - second) / (tie * (first + second)).clamp(min=1e-30) + 0.5).clamp(0, 1)
    return x.flatten(1, 2)


def padded(x: Tensor, step: int) -> Tensor:
    """With zeros below and to the right, up to a multiple of `step`."""
    rows, columns = x.shape[-2:]
    # Padded by the most and then cut, as TensorRT cannot prove that a computed padding is not negative.
    x = F.pad(x, (0, step - 1, 0, step - 1))
    return x.narrow(-2, 0, (rows + step - 1) // step * step).narrow(-1, 0, (columns + step - 1) // step * step)


def band_kernels(axial: Tensor, lateral: Tensor) -> list[Tensor]:
    """What `band_filter` takes, for real taps down the columns and complex ones, (taps, 2), along the rows."""
    shifted = torch.stack([F.pad(lateral, (0, 0, n, BLOCK - 1 - n)) for n in range(BLOCK)])
    return [axial[:, None].repeat(2 * BLOCK, 1, 1, 1), real_form(*shifted.unbind(2))[:, None, None]]


def kernel_taps(down: Tensor, across: Tensor) -> tuple[Tensor, Tensor]:
    """What `band_kernels` was given."""
    return down[0, 0, :, 0], across[1, 0, 0].reshape(-1, 2)[: 1 - BLOCK].flip(1)


def band_filter(iq: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Correlate (image, H, W, 2) with a separable filter of odd lengths. Zeros lie outside.

    A convolution of two channels leaves most of a CPU's vector idle, and is many times slower. So each row is read as
    it lies in memory, and the output channels are the parts of BLOCK neighbouring pixels.
    """
    images, height, width, _ = iq.shape
    margin = across.shape[3] // 2 - BLOCK
    rows = F.pad(iq.reshape(images, 1, height, 2 * width), (margin, margin + 2 * (BLOCK - 1)))
    rows = F.conv2d(rows, across, stride=(1, 2 * BLOCK))
    filtered = F.conv2d(rows, down, padding=(down.shape[2] // 2, 0), groups=2 * BLOCK)
    return filtered.permute(0, 2, 3, 1).reshape(images, height, -1, 2).narrow(2, 0, width)
