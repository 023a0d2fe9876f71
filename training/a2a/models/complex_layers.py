"""Complex arithmetic on real tensors, as ONNX and TensorRT have no complex type.

Feature maps are (batch, 2 x channel, H, W), with the channels ordered re, im, re, im.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCK = 8  # The band filter computes this many pixels at once, as 16 real channels fill a CPU's vector registers.
# Pooling blends two values whose powers differ by less than this fraction. Rounding errors are magnified by 1 / TIE.
TIE = 0.05


def real_form(real: Tensor, imaginary: Tensor) -> Tensor:
    """Convert complex weights (out, in, ...) to the equivalent real weights (2 out, 2 in, ...)."""
    rows = torch.stack([real, -imaginary], 2), torch.stack([imaginary, real], 2)
    return torch.stack(rows, 1).flatten(0, 1).flatten(1, 2)


class ComplexConv(nn.Module):
    """A complex 2-D convolution, computed as one real convolution. `inputs` and `outputs` count complex channels."""

    def __init__(self, inputs: int, outputs: int, size: int = 3) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, outputs, inputs, size, size) / (size * (2 * inputs) ** 0.5))
        self.bias = nn.Parameter(torch.zeros(2 * outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Convolve features (batch, 2 x inputs, H, W), and return (batch, 2 x outputs, H, W)."""
        return F.conv2d(x, real_form(*self.weight), self.bias, padding=self.weight.shape[-1] // 2)


def modulus(x: Tensor) -> Tensor:
    """Return the modulus (batch, channel, H, W) of features (batch, 2 x channel, H, W). It is at least 1e-12."""
    return x.unflatten(1, (-1, 2)).square().sum(2).clamp(min=1e-24).sqrt()


class ModReLU(nn.Module):
    """A ReLU on the modulus plus a learned bias, which keeps the phase. `channels` counts real channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.full((channels // 2, 1, 1), -0.1))

    def forward(self, x: Tensor) -> Tensor:
        """Apply the activation to features (batch, channels, H, W), and return the same shape."""
        size = modulus(x)
        return (x.unflatten(1, (-1, 2)) * ((size + self.bias).relu() / size.clamp(min=1e-6))[:, :, None]).flatten(1, 2)


def max_pool(x: Tensor, tie: float = TIE) -> Tensor:
    """Pool each 2 x 2 pixels to the value with the largest modulus. H and W must be even.

    Values that are nearly tied are blended. Rounding would otherwise choose between them, and back ends would disagree.
    """
    x = x.unflatten(1, (-1, 2))
    for axis in (3, 4):
        a, b = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
        first, second = (part.square().sum(2, keepdim=True) for part in (a.detach(), b.detach()))
        x = b + (a - b) * ((first - second) / (tie * (first + second)).clamp(min=1e-30) + 0.5).clamp(0, 1)
    return x.flatten(1, 2)


def padded(x: Tensor, step: int) -> Tensor:
    """Zero-pad images (..., H, W) at the bottom and right, so that H and W are multiples of `step`."""
    rows, columns = x.shape[-2:]
    # TensorRT cannot prove that a computed padding is not negative, so this pads by the maximum and then crops.
    x = F.pad(x, (0, step - 1, 0, step - 1))
    return x.narrow(-2, 0, (rows + step - 1) // step * step).narrow(-1, 0, (columns + step - 1) // step * step)


def band_kernels(axial: Tensor, lateral: Tensor) -> list[Tensor]:
    """Return the two kernels for `band_filter`, from real axial taps (taps,) and complex lateral taps (taps, 2)."""
    shifted = torch.stack([F.pad(lateral, (0, 0, n, BLOCK - 1 - n)) for n in range(BLOCK)])
    return [axial[:, None].repeat(2 * BLOCK, 1, 1, 1), real_form(*shifted.unbind(2))[:, None, None]]


def kernel_taps(down: Tensor, across: Tensor) -> tuple[Tensor, Tensor]:
    """Return the axial taps (taps,) and lateral taps (taps, 2) from which `band_kernels` made these kernels."""
    return down[0, 0, :, 0], across[1, 0, 0].reshape(-1, 2)[: 1 - BLOCK].flip(1)


def band_filter(iq: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Correlate zero-padded IQ (image, H, W, 2) with a separable filter of odd lengths, and return the same shape.

    A two-channel convolution leaves most of a CPU's vector lanes idle, and is many times slower. So each row is read in
    its memory order, and the output channels are the I and Q parts of BLOCK neighbouring pixels.
    """
    images, height, width, _ = iq.shape
    margin = across.shape[3] // 2 - BLOCK
    rows = F.pad(iq.reshape(images, 1, height, 2 * width), (margin, margin + 2 * (BLOCK - 1)))
    rows = F.conv2d(rows, across, stride=(1, 2 * BLOCK))
    filtered = F.conv2d(rows, down, padding=(down.shape[2] // 2, 0), groups=2 * BLOCK)
    return filtered.permute(0, 2, 3, 1).reshape(images, height, -1, 2).narrow(2, 0, width)
