"""The Muon optimiser (Jordan et al., 2024): momentum with orthogonalised updates.

Orthogonal updates keep any direction of a layer from learning more slowly than the others. PyTorch's own Muon takes
only matrices, and computes in BF16, which most CPUs must emulate.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Five iterations of this polynomial bring every singular value near 1.
ADAMW_RMS = 0.2  # Updates are scaled to the size of AdamW's, so that one learning rate serves both.


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum and decoupled weight decay, for weights of two or more dimensions."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.92) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight from its gradient, which must exist. `closure` is ignored."""
        for group in self.param_groups:
            for weights in group["params"]:
                if not (state := self.state[weights]):
                    state["velocity"] = torch.zeros_like(weights)
                state["velocity"].lerp_(weights.grad, 1 - group["momentum"])
                update = orthogonalised(weights.grad.lerp(state["velocity"], group["momentum"]).flatten(1))
                weights.mul_(1 - group["lr"] * group["weight_decay"])
                weights.sub_(update.reshape(weights.shape), alpha=group["lr"] * ADAMW_RMS * max(update.shape) ** 0.5)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values of 0.7 to 1.2."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
