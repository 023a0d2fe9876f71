"""Structural similarity, for maps and for B-mode."""

import torch
from torch import Tensor


def ssim_map(a: Tensor, b: Tensor) -> Tensor:
    """Of images (batch, rows, columns) from 0 to 1, by an 11-pixel Gaussian window with zeros beyond the edges."""
    window = torch.softmax(-0.5 * (torch.arange(-5, 6).to(a) / 1.5) ** 2, 0)

    def band(size: int) -> Tensor:
        apart = torch.arange(size, device=a.device)[:, None] - torch.arange(size, device=a.device)
        return window[apart.clamp(-5, 5) + 5] * (apart.abs() <= 5)

    mean_a, mean_b, aa, bb, ab = band(a.shape[1]) @ torch.stack([a, b, a * a, b * b, a * b]) @ band(a.shape[2])
    means, product = mean_a**2 + mean_b**2, mean_a * mean_b
    return (2 * product + 0.01**2) * (2 * (ab - product) + 0.03**2) / ((means + 0.01**2) * (aa + bb - means + 0.03**2))
