"""Reading frames from a user's files, and checking that a denoiser can be fitted to them."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.channels.options import ChannelOptions
from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.engines.engine import normalised
from usct_edge.runtime.models.a2a import checks
from usct_edge.runtime.models.a2a.frames import open_scan
from usct_edge.runtime.readers.selection import Selection

SMALLEST_SIDE = 16  # pixels


class Sample:
    """A frame that is checked and normalised for fitting. An unusable frame raises FrameError.

    `pairs` is its IQ (N, H, W, 2), scaled to a standard deviation of 1. `live` lists the sub-apertures that have
    signal.
    """

    def __init__(self, frame: NDArray[Any]) -> None:
        iq, channel_health = checks.as_iq(frame)
        pairs, _ = normalised(iq, checks.SAMPLE_AXES)
        dead = checks.examine(pairs, channel_health).dead_apertures
        if len(pairs) - len(dead) < 2:
            raise FrameError(
                Code.TOO_FEW_ELEMENTS,
                "Only one sub-aperture has any signal, so there is nothing to compare it with.",
                "Repair the other sub-apertures.",
            )
        if min(pairs.shape[1:3]) < SMALLEST_SIDE:
            raise FrameError(
                Code.WRONG_SHAPE,
                f"The frame's shape is {pairs.shape[:3]}.",
                f"A fit needs {SMALLEST_SIDE} pixels each way.",
            )
        self.pairs = torch.from_numpy(np.ascontiguousarray(pairs / pairs.std(), np.float32))
        self.live = [n for n in range(len(pairs)) if n not in dead]

    @property
    def compound(self) -> NDArray[np.complex64]:
        """The complex mean (H, W) of the sub-apertures."""
        return compound(self.pairs)


def compound(pairs: Tensor) -> NDArray[np.complex64]:
    """Return the complex mean (H, W) of the sub-apertures of IQ (N, H, W, 2)."""
    return torch.view_as_complex(pairs.mean(0).contiguous()).numpy(force=True)


def read_samples(
    source: Path, most: int, key: str | None, axes: str | None, options: ChannelOptions
) -> tuple[list[Sample], Grid | None]:
    """Return up to `most` frames, spread over a file or folder, and the last frame's grid.

    Unusable frames are skipped. The others must all have the same shape.
    """
    selection = Selection.of(source, partial(open_scan, key=key, axes=axes, options=options), most)
    places, samples = zip(*selection.usable(Sample, "Reading"), strict=True)
    if len(shapes := {tuple(sample.pairs.shape[:3]) for sample in samples}) > 1:
        raise UsctError(f"{source} holds frames of the shapes {sorted(shapes)}. Fit each sequence by itself.")
    with selection.open(places[-1][0]) as frames:
        return list(samples), frames.grid
