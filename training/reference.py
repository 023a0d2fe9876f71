"""A network as it is deployed, in PyTorch: the graph that is exported, and the answer that engines must match."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from usct_edge.runtime.geometry import Geometry
from usct_edge.training.models.base import Network
from usct_edge.training.models.blocks import Blocks
from usct_edge.training.models.meter import Meter


class Deployed(nn.Module):
    """One frame (channel, time, receiver) in; the network's outputs and the element readings out, unbatched."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.meter = None if hasattr(network, "meter") else metering(network.geometry)
        self.eval()

    def forward(self, waveforms: Tensor) -> dict[str, Tensor]:
        frames = waveforms.reshape(1, *self.network.geometry.frame_shape)
        outputs = self.network(frames)
        if self.meter is not None:
            outputs |= self.meter(frames)._asdict()
        del outputs["shot_snr_db"]
        return {name: value if name == "power" else value[0] for name, value in outputs.items()}

    @torch.no_grad()
    def outputs(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        waveforms = torch.from_numpy(frame.astype(np.float32)).to(next(self.parameters()).device)
        return {name: value.cpu().numpy() for name, value in self(waveforms).items()}


def metering(geometry: Geometry) -> nn.Sequential:
    blocks = Blocks(geometry)
    return nn.Sequential(blocks, Meter(blocks))
