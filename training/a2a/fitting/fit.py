"""Fitting a denoiser to a probe's frames, and validating the result on held-out data."""

import copy
from collections.abc import Sequence

import numpy as np
import torch

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.readers.frames import spread
from usct_edge.training.a2a.data.samples import Sample
from usct_edge.training.a2a.data.survey import survey
from usct_edge.training.a2a.fitting.edge_steps import fit_edge
from usct_edge.training.a2a.fitting.paper_steps import fit_paper
from usct_edge.training.a2a.models.checkpoint import A2ACheckpoint, starting_weights
from usct_edge.training.a2a.models.deployed import Denoiser
from usct_edge.training.a2a.models.edge import EdgeA2A
from usct_edge.training.a2a.models.paper import PaperA2A
from usct_edge.training.a2a.scoring.held_out_gain import held_out_gain_db

JUDGED_FRAMES = 3


def fit(
    samples: Sequence[Sample],
    preset: str = "edge",
    probe: str | None = None,
    start: Denoiser | None = None,
    seed: int = 0,
    device: torch.device | None = None,
) -> A2ACheckpoint:
    """Fit a denoiser to `samples`, and return its checkpoint. The fit begins from a copy of `start`, if given.

    In the provenance, `held_out_gain_db` is positive if the result beats the plain compound, and `kept_start` is true
    if the starting weights were kept.
    """
    apertures, height, width, _ = samples[0].pairs.shape
    if start is not None and start.apertures not in (None, apertures):
        raise UsctError(
            f"The frames have {apertures} sub-apertures, and the earlier fit {start.apertures}. Start a new fit."
        )
    torch.manual_seed(seed)
    network = copy.deepcopy(start or (starting_weights() if preset == "edge" else PaperA2A(apertures))).to(device)
    surveyor = network if isinstance(network, EdgeA2A) else starting_weights().to(device)
    frames = [sample.pairs[sample.live].to(device) for sample in samples]
    surveys = [survey(surveyor, frame) for frame in frames]

    def validation_gain_db(network: Denoiser) -> float:
        torch.manual_seed(seed)  # Every network is scored with the same noise.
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
    gain_db = validation_gain_db(network)
    kept_start = False
    if all(map(torch.equal, before.parameters(), network.parameters())):
        kept_start = True
    elif (start or preset == "edge") and (earlier_db := validation_gain_db(before)) >= gain_db:
        network = before
        gain_db = earlier_db
        kept_start = True
    provenance = {
        "frames": len(samples),
        "steps": steps,
        "seed": seed,
        "held_out_gain_db": gain_db,
        "kept_start": kept_start,
    }
    return A2ACheckpoint(preset, network.cpu(), provenance, probe, (apertures, height, width))
