"""Calibration of a network's uncertainty on held-out frames."""

import numpy as np
import torch

from usct_edge.runtime.models.mux.geometry import SOFT_TISSUE_BELOW_M_S
from usct_edge.runtime.models.mux.uncertainty import COVERAGE
from usct_edge.training.mux.fitting.frame_feed import FrameFeed
from usct_edge.training.mux.models.base import Network

MIN_FRAMES = 16  # A smaller set is repeated, with other mirrors and faults.
PIXEL_STRIDE = 3


@torch.no_grad()
def fit_uncertainty(network: Network, held_out: FrameFeed, seed: int) -> float:
    """Set and return the factor at which the uncertainty covers the error at COVERAGE of the soft-tissue pixels."""
    assert network.uncertainty is not None
    network.uncertainty.factor.fill_(1)
    network.eval()
    count = max(MIN_FRAMES, len(held_out))
    steps = (([n % len(held_out)], np.random.default_rng([seed, 3, n])) for n in range(count))
    ratios: list[float] = []
    for frames, truth in held_out.training_batches(steps):
        outputs = network(frames)
        ratio = (outputs["sos"] - truth).abs() / outputs["uncertainty_m_s"]
        ratios += ratio[truth < SOFT_TISSUE_BELOW_M_S][:: PIXEL_STRIDE**2].tolist()
    factor = float(np.quantile(ratios, COVERAGE))
    network.uncertainty.factor.fill_(factor)
    return factor
