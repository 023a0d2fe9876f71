"""Fitting a denoiser to a probe's frames, and judging whether the result is worth delivering."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.a2a import checks
from usct_edge.runtime.a2a.frames import open_iq
from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.engine import normalised
from usct_edge.runtime.errors import FrameError, UsctError
from usct_edge.runtime.frames import spread
from usct_edge.runtime.grid import Grid
from usct_edge.runtime.selection import Selection
from usct_edge.training.a2a.checkpoint import A2ACheckpoint
from usct_edge.training.a2a.deployed import Denoiser
from usct_edge.training.a2a.edge import EdgeA2A
from usct_edge.training.a2a.edge_fit import fit_edge
from usct_edge.training.a2a.judge import held_out_gain_db
from usct_edge.training.a2a.paper import PaperA2A
from usct_edge.training.a2a.paper_fit import fit_paper
from usct_edge.training.a2a.survey import survey
from usct_edge.training.checkpoint import load_checkpoint

SMALLEST_SIDE = 16  # pixels
JUDGED_FRAMES = 3


class Sample:
    """A frame that can be learned from. Raises FrameError for any other."""

    def __init__(self, frame: NDArray[Any]) -> None:
        pairs, _ = normalised(checks.as_pairs(frame), checks.SAMPLE_AXES)
        dead = checks.examine(pairs).dead_apertures
        if len(pairs) - len(dead) < 2:
            raise FrameError(
                "Only one sub-aperture has any signal, so there is nothing to compare it with. Mend the rest."
            )
        if min(pairs.shape[1:3]) < SMALLEST_SIDE:
            raise FrameError(f"The frame's shape is {pairs.shape[:3]}. A fit needs {SMALLEST_SIDE} pixels each way.")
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


def starting_weights() -> EdgeA2A:
    network = load_checkpoint(model_path("a2a", ".pt")).network
    assert isinstance(network, EdgeA2A)
    return network


def fit(
    samples: Sequence[Sample],
    preset: str = "edge",
    probe: str | None = None,
    start: Denoiser | None = None,
    seed: int = 0,
    device: torch.device | None = None,
) -> A2ACheckpoint:
    """`start` is left as it is. The provenance's `held_out_gain_db` is positive if the fit beats the plain compound."""
    apertures, height, width, _ = samples[0].pairs.shape
    if start is not None and start.apertures not in (None, apertures):
        raise UsctError(
            f"The frames have {apertures} sub-apertures, and the earlier fit {start.apertures}. Fit afresh."
        )
    torch.manual_seed(seed)
    network = copy.deepcopy(start or (starting_weights() if preset == "edge" else PaperA2A(apertures))).to(device)
    surveyor = network if isinstance(network, EdgeA2A) else starting_weights().to(device)
    frames = [sample.pairs[sample.live].to(device) for sample in samples]
    surveys = [survey(surveyor, frame) for frame in frames]

    def judged(network: Denoiser) -> float:
        torch.manual_seed(seed)  # the same noise for all
        gains = [
            held_out_gain_db(lambda iq: network(iq)["denoised"], frames[n], surveys[n], network.apertures or 2)
            for n in spread(len(frames), JUDGED_FRAMES)
        ]
        return round(float(np.nan_to_num(np.mean(gains))), 4)

    before = copy.deepcopy(network)
    if isinstance(network, EdgeA2A):
        steps = fit_edge(network, surveys)
    else:
        steps = fit_paper(network, [sample.pairs.to(device) for sample in samples])
    gain_db, kept = judged(network), False
    if all(map(torch.equal, before.parameters(), network.parameters())):
        kept = True
    elif (start or preset == "edge") and (earlier_db := judged(before)) >= gain_db:
        network, gain_db, kept = before, earlier_db, True
    provenance = {"frames": len(samples), "steps": steps, "seed": seed, "held_out_gain_db": gain_db, "kept_start": kept}
    return A2ACheckpoint(preset, network.cpu(), provenance, probe, (apertures, height, width))
