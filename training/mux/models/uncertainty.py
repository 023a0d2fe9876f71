"""The head that says how far each pixel of a map may be from the truth."""

import torch
from torch import Tensor, nn

from usct_edge.runtime.models.mux.uncertainty import COVERAGE

USUAL_M_S = 20.0
LEAST_M_S, MOST_M_S = 1.0, 2300.0


class Uncertainty(nn.Module):
    """It learns the COVERAGE quantile of the error while the map is trained. Held-out frames then set its `factor`."""

    def __init__(self, channels: int, outputs: int = 1, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(channels, width, 1), nn.ReLU(), nn.Conv2d(width, outputs, 1))
        self.factor = nn.Buffer(torch.zeros(()))  # 0 until it is fitted

    def forward(self, features: Tensor) -> Tensor:
        """Return the natural logarithm of the uncertainty, in units of USUAL_M_S."""
        return self.layers(features).float()

    def in_m_s(self, logarithm: Tensor) -> Tensor:
        return (logarithm.clamp(-20, 20).exp() * (USUAL_M_S * self.factor)).clamp(LEAST_M_S, MOST_M_S)

    @staticmethod
    def loss(logarithm: Tensor, error_m_s: Tensor) -> Tensor:
        """Return each pixel's pinball loss. Logarithms keep the quantile, and let sure pixels count as much."""
        excess = (error_m_s.detach().abs().clamp(min=LEAST_M_S / 2) / USUAL_M_S).log() - logarithm
        return COVERAGE * excess + (-excess).relu()
