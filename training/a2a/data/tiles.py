"""The pixels that no fit learns from."""

import torch
from torch import Tensor

TILE = 32  # pixels, or fewer in a small frame


def held_out(frame: Tensor) -> Tensor:
    """(H, W) for a frame (N, H, W, ...): a quarter of its tiles, spread evenly over it."""
    row, column = (torch.arange(size, device=frame.device) // min(TILE, max(1, size // 4)) for size in frame.shape[1:3])
    return (2 * row[:, None] + column) % 4 == 1
