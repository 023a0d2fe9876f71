"""Layers that both models are built from."""

import torch.nn.functional as F
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, stride: int | tuple[int, int] = 1, *, relu: bool = True) -> nn.Sequential:
    """Return a 3 x 3 convolution from `inputs` to `outputs` channels, with batch norm and an optional ReLU."""
    layers = [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]
    return nn.Sequential(*layers, *([nn.ReLU()] if relu else []))


class Residual(nn.Module):
    """A residual block of two 3 x 3 convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = convolution(channels, channels)
        self.second = convolution(channels, channels, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to features (batch, channels, H, W), and return the same shape."""
        return F.relu(x + self.second(self.first(x)))


def fold_batch_norm(module: nn.Module) -> None:
    """Fold the batch norm of each `convolution` into its weights, in place. This also puts `module` in eval mode."""
    for layers in module.eval().modules():
        if isinstance(layers, nn.Sequential) and len(layers) > 1 and isinstance(layers[1], nn.BatchNorm2d):
            assert isinstance(layers[0], nn.Conv2d)
            layers[0] = nn.utils.fuse_conv_bn_eval(layers[0], layers[1])
            del layers[1]
