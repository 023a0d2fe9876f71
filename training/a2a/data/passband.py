"""Designing a probe's band filter from its signal spectrum and its total (signal plus noise) spectrum."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from usct_edge.training.a2a.models.edge import TAPS

PATCH = 32  # the side of a patch in pixels, which is also the number of frequency bins along each axis


def patches(images: Tensor) -> Tensor:
    """Cut images (..., H, W) into half-overlapping patches (..., patch, PATCH, PATCH).

    A small image is zero-padded, so there are always at least two patches.
    """
    images = F.pad(images, (0, max(0, PATCH * 3 // 2 - images.shape[-1]), 0, max(0, PATCH - images.shape[-2])))
    return images.unfold(-2, PATCH, PATCH // 2).unfold(-2, PATCH, PATCH // 2).flatten(-4, -3)


def spectra(images: Tensor) -> Tensor:
    """Return the 2-D FFTs (..., patch, PATCH, PATCH) of the sine-windowed `patches` of complex images (..., H, W)."""
    taper = torch.sin(math.pi * (torch.arange(PATCH, device=images.device) + 0.5) / PATCH)
    return torch.fft.fft2(patches(images) * taper[:, None] * taper) * (2 / PATCH)


def responses(signal: Tensor, total: Tensor) -> Tensor:
    """Return the separable Wiener filter's axial and lateral responses (batch, 2, PATCH), which peak at 1.

    `signal` and `total` are power spectra (batch, PATCH, PATCH). The axial response is even, because its taps are real.
    """
    signal, total = (spectrum + spectrum.flip(1).roll(1, 1) for spectrum in (signal, total))
    lateral = torch.ones_like(total[:, :1])
    for _ in range(3):
        axial = (signal * lateral).sum(2, keepdim=True) / (total * lateral**2).sum(2, keepdim=True)
        lateral = (signal * axial).sum(1, keepdim=True) / (total * axial**2).sum(1, keepdim=True)
    response = torch.stack([axial[:, :, 0], lateral[:, 0]], 1)
    marginals = torch.stack([signal.sum(2), signal.sum(1)], 1)
    mean_gain = (response * marginals).sum(2, keepdim=True) / marginals.sum(2, keepdim=True)
    return (response / mean_gain).clamp(0, 1)


def taps_of(response: Tensor) -> Tensor:
    """Convert a frequency response (..., PATCH) to complex filter taps (..., TAPS // 2 + 1).

    The taps run from the centre outwards, as `EdgeA2A` stores them.
    """
    return torch.fft.fft(response)[..., : TAPS // 2 + 1] / PATCH


def response_of(taps: Tensor, size: int) -> Tensor:
    """Return the real frequency response (..., size) of taps in the layout of `taps_of`."""
    return 2 * (torch.fft.ifft(taps, size) * size).real - taps[..., :1].real
