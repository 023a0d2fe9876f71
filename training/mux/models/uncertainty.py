"""The head that estimates how far each pixel of a map may be from the truth."""

import torch
from torch import Tensor, nn

from usct_edge.runtime.models.mux.uncertainty import COVERAGE

USUAL_M_S = 20.0
MIN_M_S, MAX_M_S = 1.0, 2300.0


class Uncertainty(nn.Module):
    """Learns the COVERAGE quantile of the map's error in training. Held-out frames then calibrate its `factor`."""

    def __init__(self, channels: int, outputs: int = 1, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(channels, width, 1), nn.ReLU(), nn.Conv2d(width, outputs, 1))
        self.factor = nn.Buffer(torch.zeros(()))  # 0 until it is fitted

    def forward(self, features: Tensor) -> Tensor:
        """Return log(uncertainty / USUAL_M_S), (batch, outputs, row, column), from (batch, channels, row, column)."""
        return self.layers(features).float()

    def in_m_s(self, logarithm: Tensor) -> Tensor:
        """Convert the output of `forward` to a calibrated uncertainty in m/s."""
        return (logarithm.clamp(-20, 20).exp() * (USUAL_M_S * self.factor)).clamp(MIN_M_S, MAX_M_S)

    @staticmethod
    def loss(logarithm: Tensor, error_m_s: Tensor) -> Tensor:
        """Return each pixel's pinball loss on the logarithm of its error.

        The logarithm preserves the quantile, and gives pixels with small errors as much weight as the others.
        """
        excess = (error_m_s.detach().abs().clamp(min=MIN_M_S / 2) / USUAL_M_S).log() - logarithm
        return COVERAGE * excess + (-excess).relu()
