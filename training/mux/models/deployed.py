"""MUX-USCT as it is exported: one raw frame gives the map and the element readings."""

from torch import Tensor, nn

from usct_edge.runtime.models.mux import uncertainty
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.blocks import Blocks
from usct_edge.training.mux.models.meter import Meter
from usct_edge.training.mux.models.tuning import DEFAULT, Tuning


class DeployedMux(nn.Module):
    """Wraps a network for inference on one frame, and adds the element readings if the network has no meter."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.meter = None if hasattr(network, "meter") else metering(network.geometry, network.tuning)
        # Checkpoints of format 1 have no trained head for the uncertainty.
        self.is_calibrated = network.uncertainty is not None and bool(network.uncertainty.factor > 0)
        self.eval()

    def forward(self, waveforms: Tensor) -> dict[str, Tensor]:
        """Return the network's outputs and the element readings for one frame (channel, time, receiver).

        Only `power` keeps its batch axis. The uncertainty is left out unless it is calibrated.
        """
        frames = waveforms.reshape(1, *self.network.geometry.frame_shape)
        outputs = self.network(frames)
        if not self.is_calibrated:
            outputs.pop(uncertainty.OUTPUT, None)
        if self.meter is not None:
            outputs |= self.meter(frames)._asdict()
        return {name: value if name == "power" else value[0] for name, value in outputs.items()}


def metering(geometry: Geometry, tuning: Tuning = DEFAULT) -> nn.Sequential:
    """Return a module that turns raw frames (batch, path, source, time, receiver) into element `Readings`."""
    blocks = Blocks(geometry, tuning)
    return nn.Sequential(blocks, Meter(blocks))
