"""The held-out pixels, which no fit trains on."""

import torch
from torch import Tensor

TILE = 32  # the side of a tile in pixels; a small frame has smaller tiles


def held_out(frame: Tensor) -> Tensor:
    """Return the held-out mask (H, W) of a frame (N, H, W, ...). It covers a quarter of the tiles, evenly spread."""
    row, column = (torch.arange(size, device=frame.device) // min(TILE, max(1, size // 4)) for size in frame.shape[1:3])
    return (2 * row[:, None] + column) % 4 == 1
