"""The interface of a network that the trainer, the evaluation and the exporter use."""

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.models.tuning import DEFAULT, Tuning
from usct_edge.training.mux.models.uncertainty import Uncertainty


class Tables(nn.Module):
    """A module with constant tables that are computed from the geometry, and so are not stored in checkpoints."""

    def table(self, values: ArrayLike, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return `values` as a non-persistent buffer, to be assigned to an attribute."""
        return nn.Buffer(torch.tensor(values, dtype=dtype).contiguous(), persistent=False)


class Network(Tables):
    """Maps raw frames (batch, path, source, time, receiver) to outputs with `sos`, (batch, rows, columns) in m/s."""

    learning_rate = 1e-3 / 3
    trains_with_faults = False
    orthogonal_updates = False  # whether Muon, and not AdamW, trains its convolutions

    def __init__(self, geometry: Geometry, tuning: Tuning = DEFAULT) -> None:
        super().__init__()
        self.geometry, self.tuning = geometry, tuning

    @property
    def uncertainty(self) -> Uncertainty | None:
        """The head that gives the output `uncertainty_m_s`, or None if the network has none."""
        return None

    def loss(self, outputs: dict[str, Tensor], truth: Tensor) -> Tensor:
        """Return the L1 loss against the true maps (batch, rows, columns), in units of 100 m/s."""
        return F.l1_loss(outputs["sos"], truth) / 100
