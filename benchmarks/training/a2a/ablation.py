"""What each stage of the `edge` fit adds, and what the paper's contrastive loss adds to it. It resumes.

python -m benchmarks.training.a2a.ablation --output benchmarks/results/a2a
"""

import argparse
import copy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.training.a2a.common import Results, denoised, fitted, noisy, scan, scored, table
from usct_edge.training.a2a.data.samples import Sample
from usct_edge.training.a2a.data.survey import survey
from usct_edge.training.a2a.fitting import edge_steps as edge_fit
from usct_edge.training.a2a.models.checkpoint import starting_weights
from usct_edge.training.a2a.models.edge import EdgeA2A
from usct_edge.training.a2a.models.paper import contrastive_loss

STEPS, RATE = 64, 1e-4
NOISES = "channels", "white"
SCORES = "error_db", "gcnr", "faint_db"


def filter_only(iq):
    with patch.object(edge_fit, "MAX_ROUNDS", 0):
        return fitted(iq).network


def all_weights(iq, contrast):
    """The fit, then more steps on the whole U-Net. With `contrast`, a noise encoder is trained beside it.

    The two views are the mixtures as they are and with the two that depend on the apertures' order exchanged. The
    best step is chosen on held-out pixels, as in the fit.
    """
    network = fitted(iq).network
    data = edge_fit.Recorrupter([survey(network, Sample(iq).pairs)])
    best, noise = edge_fit.Best(network, data.draw(edge_fit.JUDGED_CROPS, unseen=True)), EdgeA2A()
    noise.taps = network.taps
    optimizer = torch.optim.Adam(
        [{"params": network.anatomy.parameters()}, {"params": noise.anatomy.parameters(), "lr": 1e-3}], RATE
    )
    for step in range(1, STEPS + 1):
        pairs = data.draw(edge_fit.CROPS, unseen=False)
        loss = edge_fit.errors(network, pairs)[0].mean()
        if contrast:
            views = torch.stack([pairs.given[0], pairs.given[0, [0, 2, 1]]])
            inside = network.band(views.flatten(0, 1)).reshape(views.shape).detach()
            loss = loss + contrast * contrastive_loss(
                *(each.read(inside, views).pyramid[:3] for each in (network, noise))
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % edge_fit.ROUND == 0:
            best.consider(step)
    last = copy.deepcopy(network)
    best.restore()
    return {"best step": network, "last step": last}


VARIANTS = {
    "starting weights": lambda iq: {"": starting_weights()},
    "+ band filter from the spectra": lambda iq: {"": filter_only(iq)},
    "+ steps on taps and outside gain (the fit)": lambda iq: {"": fitted(iq).network},
    "+ steps on all weights": lambda iq: all_weights(iq, 0),
    "+ all weights, contrastive loss x 0.01": lambda iq: all_weights(iq, 0.01),
    "+ all weights, contrastive loss x 1": lambda iq: all_weights(iq, 1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    folder = parser.parse_args().output
    results = Results(folder / "ablation.json")
    for apertures, snr_db, noise in ((n, db, noise) for n, db in ((2, 10), (8, 0), (4, 20)) for noise in NOISES):
        scene = scan("lesions", apertures)
        iq = noisy(scene, snr_db)
        if noise == "white":
            white = np.random.default_rng(0).normal(size=(*iq.shape, 2)) @ [1, 1j]
            iq = scene.clean + white * (iq - scene.clean).std() / white.std()
        for variant, fit in VARIANTS.items():
            if not results.where(
                **(case := {"apertures": apertures, "snr": snr_db, "noise": noise, "variant": variant})
            ):
                for stop, network in fit(iq).items():
                    results.add(case | {"stop": stop}, scored(denoised(network, iq).mean(0), scene))
    rows = [
        [
            variant,
            stop,
            *(results.mean(score, variant=variant, stop=stop, noise=noise) for noise in NOISES for score in SCORES),
        ]
        for variant, stop in dict.fromkeys((row["variant"], row["stop"]) for row in results.rows)
    ]
    (folder / "ablation.md").write_text(
        "# What each stage of the edge fit adds\n\nFrom `a2a_ablation.py`: means over three scenes.\n\n"
        + table(["stage", "kept", *(f"{noise}: {score}" for noise in NOISES for score in SCORES)], rows)
    )
