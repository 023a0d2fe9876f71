"""The PyTorch back end. It runs the module that is exported, and gives the outputs that engines must match."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.core.manifest import sha256
from usct_edge.training.shared.checkpoint import Checkpoint
from usct_edge.training.shared.devices import choose_device


class TorchBackend(Backend):
    """A back end that runs a checkpoint. It is the reference, so it has no stored outputs for a self-test."""

    def __init__(self, checkpoint: Checkpoint, path: Path, device: str = "cpu") -> None:
        """Deploy `checkpoint` on `device`. `path` is its file, whose SHA-256 identifies the model."""
        self.device = choose_device(device)
        self.module, self.manifest = checkpoint.deployed()
        self.module.to(self.device)
        self.name = f"PyTorch {torch.__version__} on {self.device}"
        self.digest = sha256(path.read_bytes())

    @torch.no_grad()
    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        samples = torch.from_numpy(np.require(frame, np.float32, ["C", "W"])).to(self.device)
        return {name: value.cpu().numpy() for name, value in self.module(samples).items()}

    def close(self) -> None:
        del self.module
