"""Local means of images."""

import torch
from torch import Tensor


def smoothed(images: Tensor, sigmas: list[float]) -> Tensor:
    """A Gaussian mean over the last two axes, which takes no zeros from outside the image."""
    down, across = (
        (-0.5 * ((n := torch.arange(size, device=images.device)) - n[:, None]).div(sigma).square()).softmax(1)
        for size, sigma in zip(images.shape[-2:], sigmas, strict=True)
    )
    return down @ images @ across.T
