"""Structural similarity (SSIM), for speed-of-sound maps and for B-mode images."""

import torch
from torch import Tensor


def ssim_map(a: Tensor, b: Tensor) -> Tensor:
    """Return the SSIM at each pixel of two batches of images (batch, rows, columns) with values from 0 to 1.

    The window is an 11-pixel Gaussian, and the images are zero-padded.
    """
    window = torch.softmax(-0.5 * (torch.arange(-5, 6).to(a) / 1.5) ** 2, 0)

    def blur_matrix(size: int) -> Tensor:
        offset = torch.arange(size, device=a.device)[:, None] - torch.arange(size, device=a.device)
        return window[offset.clamp(-5, 5) + 5] * (offset.abs() <= 5)

    mean_a, mean_b, aa, bb, ab = (
        blur_matrix(a.shape[1]) @ torch.stack([a, b, a * a, b * b, a * b]) @ blur_matrix(a.shape[2])
    )
    squared_means = mean_a**2 + mean_b**2
    product = mean_a * mean_b
    return (
        (2 * product + 0.01**2)
        * (2 * (ab - product) + 0.03**2)
        / ((squared_means + 0.01**2) * (aa + bb - squared_means + 0.03**2))
    )
