"""The band filter that suits a probe, from the spectra of its signal and of everything."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from usct_edge.training.a2a.models.edge import TAPS

PATCH = 32  # pixels, and so the number of frequencies along each axis


def patches(images: Tensor) -> Tensor:
    """(..., H, W) to overlapping (..., patch, PATCH, PATCH). There are at least two."""
    images = F.pad(images, (0, max(0, PATCH * 3 // 2 - images.shape[-1]), 0, max(0, PATCH - images.shape[-2])))
    return images.unfold(-2, PATCH, PATCH // 2).unfold(-2, PATCH, PATCH // 2).flatten(-4, -3)


def spectra(images: Tensor) -> Tensor:
    """The transforms of the tapered `patches` of complex images."""
    taper = torch.sin(math.pi * (torch.arange(PATCH, device=images.device) + 0.5) / PATCH)
    return torch.fft.fft2(patches(images) * taper[:, None] * taper) * (2 / PATCH)


def responses(signal: Tensor, total: Tensor) -> Tensor:
    """Power spectra (batch, PATCH, PATCH) to (batch, 2, PATCH): the separable Wiener filter, with its top at 1.

    Its axial response is even, as that of real taps is.
    """
    signal, total = (spectrum + spectrum.flip(1).roll(1, 1) for spectrum in (signal, total))
    lateral = torch.ones_like(total[:, :1])
    for _ in range(3):
        axial = (signal * lateral).sum(2, keepdim=True) / (total * lateral**2).sum(2, keepdim=True)
        lateral = (signal * axial).sum(1, keepdim=True) / (total * axial**2).sum(1, keepdim=True)
    both, along = torch.stack([axial[:, :, 0], lateral[:, 0]], 1), torch.stack([signal.sum(2), signal.sum(1)], 1)
    typical = (both * along).sum(2, keepdim=True) / along.sum(2, keepdim=True)
    return (both / typical).clamp(0, 1)


def taps_of(response: Tensor) -> Tensor:
    """(..., PATCH) to complex (..., TAPS // 2 + 1), from the centre outwards, as `EdgeA2A` keeps them."""
    return torch.fft.fft(response)[..., : TAPS // 2 + 1] / PATCH


def response_of(taps: Tensor, size: int) -> Tensor:
    """The real gain of such taps at each of `size` frequencies."""
    return 2 * (torch.fft.ifft(taps, size) * size).real - taps[..., :1].real
