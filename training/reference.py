"""A network as it is deployed, in PyTorch: the graph that is exported, and the answer that engines must match."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.manifest import FORMAT_VERSION, Manifest, sha256
from usct_edge.training.checkpoint import load_checkpoint
from usct_edge.training.devices import choose_device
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
        return {name: value if name == "power" else value[0] for name, value in outputs.items()}


class TorchBackend(Backend):
    """A checkpoint behind the runtime's interface. Being the reference, it has no answer to be tested against."""

    def __init__(self, path: Path, device: str = "cpu", geometry: Geometry | None = None) -> None:
        checkpoint, self.device = load_checkpoint(path, geometry), choose_device(device)
        self.module = Deployed(checkpoint.network).to(self.device)
        self.name = f"PyTorch {torch.__version__} on {self.device}"
        self.digest = sha256(path.read_bytes())
        geometry = checkpoint.network.geometry
        self.manifest = Manifest(FORMAT_VERSION, "mux", checkpoint.preset, geometry, "fp32", checkpoint.provenance, {})

    @torch.no_grad()
    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        waveforms = torch.from_numpy(np.require(frame, np.float32, ["C", "W"])).to(self.device)
        return {name: value.cpu().numpy() for name, value in self.module(waveforms).items()}

    def close(self) -> None:
        del self.module


def metering(geometry: Geometry) -> nn.Sequential:
    blocks = Blocks(geometry)
    return nn.Sequential(blocks, Meter(blocks))
