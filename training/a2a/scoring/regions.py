"""The regions that a scene of IQ is scored on."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.models.a2a.frames import Scan
from usct_edge.runtime.readers.regions import Regions, chosen_regions, read_masks
from usct_edge.training.a2a.scoring import metrics


def scored_regions(frames: Scan, file: Path | None, discs: Sequence[str]) -> Regions:
    """Return the masks (H, W) to score: those in `file` if given, or else the data's own. Discs override either."""
    shape = frames.image_shape[1:]
    if discs and frames.grid is None:
        logging.getLogger(__name__).warning("%s has no grid, so the discs are in pixels.", frames.path)
    own = None if file else read_masks(frames.path, shape, metrics.REGIONS)
    regions = chosen_regions(shape, frames.grid, file, discs, metrics.REGIONS, own)
    if (regions.get("signal", np.False_) & regions.get("noise", np.False_)).any():
        raise UsctError("The signal and noise regions overlap. Move them apart.")
    if regions.keys() - {"wire"} and not ("signal" in regions and regions.keys() & {"noise", "faint"}):
        raise UsctError("Contrast needs a signal region and another to compare it with. Give both signal and noise.")
    return regions
