"""OpenPros's metrics, and the soft-tissue error, which those metrics hide because bone widens the range of speeds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from usct_edge.runtime.models.mux.geometry import FASTEST_M_S, SLOWEST_M_S, SOFT_TISSUE_BELOW_M_S
from usct_edge.training.shared.similarity import ssim_map


@dataclass(frozen=True)
class Scores:
    """The scores of a set of maps, with errors in m/s. RMSE is over all pixels; the others are means over maps."""

    mae: float
    soft_mae: float
    rmse: float
    ssim: float
    pcc: float
    flat_soft_mae: float  # a baseline: the soft-tissue MAE of the best constant for each map

    @classmethod
    def over(cls, batches: Iterable[tuple[Tensor, Tensor]]) -> "Scores":
        """Score batches of predicted and true maps, each (batch, rows, columns) in m/s."""
        return cls.mean([row for batch in batches for row in per_map(*batch)])

    @classmethod
    def mean(cls, rows: list[list[float]]) -> "Scores":
        """Average the rows that `per_map` returned."""
        mae, soft_mae, mse, ssim, pcc, flat = torch.tensor(rows, dtype=torch.float64).mean(0).tolist()
        return cls(mae, soft_mae, math.sqrt(mse), ssim, pcc, flat)

    def __str__(self) -> str:
        return (
            f"MAE {self.mae:.1f} m/s, soft-tissue MAE {self.soft_mae:.1f} (a flat map gives {self.flat_soft_mae:.1f})"
        )


def per_map(predicted: Tensor, truth: Tensor) -> list[list[float]]:
    """Return a row for each pair of maps (batch, rows, columns): the fields of `Scores`, with MSE in place of RMSE."""
    predicted, truth = predicted.double(), truth.double()
    error = (predicted - truth).flatten(1)
    soft = (truth < SOFT_TISSUE_BELOW_M_S).flatten(1)
    centred = [maps.flatten(1) - maps.mean((1, 2))[:, None] for maps in (predicted, truth)]
    speeds = truth.flatten(1).where(soft, math.nan)
    columns = [
        error.abs().mean(1),
        (error.abs() * soft).sum(1) / soft.sum(1).clamp(min=1),
        error.square().mean(1),
        ssim_map(*((maps - SLOWEST_M_S) / (FASTEST_M_S - SLOWEST_M_S) for maps in (predicted, truth))).mean((1, 2)),
        F.cosine_similarity(centred[0], centred[1]),
        (speeds - speeds.nanmedian(1, keepdim=True).values).abs().nanmean(1).nan_to_num(),
    ]
    # The result is Python floats, because small tensors kept between large ones fragment the heap by gigabytes
    # over a long run.
    return torch.stack(columns, 1).tolist()
