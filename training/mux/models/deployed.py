"""MUX-USCT as it is deployed."""

from torch import Tensor, nn

from usct_edge.runtime.models.mux import uncertainty
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.blocks import Blocks
from usct_edge.training.mux.models.meter import Meter
from usct_edge.training.mux.models.tuning import DEFAULT, Tuning


class DeployedMux(nn.Module):
    """One frame (channel, time, receiver) in; the network's outputs and the element readings out, unbatched."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.meter = None if hasattr(network, "meter") else metering(network.geometry, network.tuning)
        # Checkpoints of format 1 have no trained head for the uncertainty.
        self.is_calibrated = network.uncertainty is not None and bool(network.uncertainty.factor > 0)
        self.eval()

    def forward(self, waveforms: Tensor) -> dict[str, Tensor]:
        frames = waveforms.reshape(1, *self.network.geometry.frame_shape)
        outputs = self.network(frames)
        if not self.is_calibrated:
            outputs.pop(uncertainty.OUTPUT, None)
        if self.meter is not None:
            outputs |= self.meter(frames)._asdict()
        return {name: value if name == "power" else value[0] for name, value in outputs.items()}


def metering(geometry: Geometry, tuning: Tuning = DEFAULT) -> nn.Sequential:
    blocks = Blocks(geometry, tuning)
    return nn.Sequential(blocks, Meter(blocks))
