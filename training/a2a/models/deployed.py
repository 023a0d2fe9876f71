"""The deployed form of a denoiser, which is the module that is exported."""

from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from usct_edge.runtime.core.manifest import Tensor as StoredTensor
from usct_edge.runtime.core.manifest import sha256
from usct_edge.runtime.models.a2a.limits import WIDEST_RANGE_DB
from usct_edge.training.a2a.models.edge import ADAPTABLE, EdgeA2A
from usct_edge.training.a2a.models.paper import PaperA2A

Denoiser = EdgeA2A | PaperA2A


class DeployedA2A(nn.Module):
    """A frozen copy of a denoiser, with the B-mode image as an extra output."""

    def __init__(self, network: Denoiser) -> None:
        super().__init__()
        self.network = network.frozen()
        self.eval()

    def for_updates(self) -> dict[str, Any]:
        """Return the manifest fields for updates: the adaptable weights, and the SHA-256 of all the other weights.

        The `paper` preset takes no updates, so its result is empty.
        """
        if not isinstance(self.network, EdgeA2A):
            return {}
        weights = {name: StoredTensor.of(values.numpy(force=True)) for name, values in self.named_parameters()}
        adaptable = {name: weights.pop(name) for name in (f"network.{name}" for name in ADAPTABLE)}
        return {"adaptable": adaptable, "base_sha256": sha256(msgspec.json.encode(weights))}

    def forward(self, iq: Tensor) -> dict[str, Tensor]:
        """Denoise IQ (N, H, W, 2). Return `denoised` (same shape), `power` (1,) and `bmode_db` (H, W), peak 0 dB."""
        outputs = self.network(iq)
        apertures, height, width, _ = iq.shape
        # ONNX Runtime is slow to sum along a first or a short axis, so this uses a matrix product and a transpose.
        compound = iq.new_ones(1, apertures) @ outputs["denoised"].flatten(1)
        real, imaginary = (compound * compound).reshape(-1, 2).T.split(1)
        power = (real + imaginary).reshape(height, width)
        share = (power / power.amax((0, 1))).clamp(min=10 ** (-WIDEST_RANGE_DB / 10))
        return outputs | {"bmode_db": 10 * torch.log10(share)}
