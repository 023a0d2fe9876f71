"""Gaussian smoothing of images."""

import torch
from torch import Tensor


def smoothed(images: Tensor, sigmas: list[float]) -> Tensor:
    """Smooth images (..., H, W) with a Gaussian whose `sigmas` are in pixels, along H and then W.

    The kernel is renormalised at the edges, so no zero padding enters the mean.
    """
    down, across = (
        (-0.5 * ((n := torch.arange(size, device=images.device)) - n[:, None]).div(sigma).square()).softmax(1)
        for size, sigma in zip(images.shape[-2:], sigmas, strict=True)
    )
    return down @ images @ across.T
