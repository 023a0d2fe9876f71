"""Frames of IQ that a denoiser can learn from, read from a user's files."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.engines.engine import normalised
from usct_edge.runtime.models.a2a import checks
from usct_edge.runtime.models.a2a.frames import open_iq
from usct_edge.runtime.readers.selection import Selection

SMALLEST_SIDE = 16  # pixels


class Sample:
    """A frame that can be learned from. Raises FrameError for any other."""

    def __init__(self, frame: NDArray[Any]) -> None:
        pairs, _ = normalised(checks.as_pairs(frame), checks.SAMPLE_AXES)
        dead = checks.examine(pairs).dead_apertures
        if len(pairs) - len(dead) < 2:
            raise FrameError(
                Code.TOO_FEW_ELEMENTS,
                "Only one sub-aperture has any signal, so there is nothing to compare it with.",
                "Mend the rest.",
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
        return compound(self.pairs)


def compound(pairs: Tensor) -> NDArray[np.complex64]:
    return torch.view_as_complex(pairs.mean(0).contiguous()).numpy(force=True)


def read_samples(source: Path, most: int, key: str | None, axes: str | None) -> tuple[list[Sample], Grid | None]:
    """Up to `most` frames from all over a file or folder, and the last one's grid. Bad ones are left out."""
    selection = Selection.of(source, partial(open_iq, key=key, axes=axes), most)
    places, samples = zip(*selection.usable(Sample, "Reading"), strict=True)
    if len(shapes := {tuple(sample.pairs.shape[:3]) for sample in samples}) > 1:
        raise UsctError(f"{source} holds frames of the shapes {sorted(shapes)}. Fit each sequence by itself.")
    with selection.open(places[-1][0]) as frames:
        return list(samples), frames.grid
