"""The published A2A under each choice that its paper leaves open, from a start of ReLU. It resumes.

python -m benchmarks.training.a2a.choices --output benchmarks/results/a2a
"""

import argparse
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from benchmarks.training.a2a.common import Results, denoised, noisy, scan, scored, table
from usct_edge.training.a2a.data.samples import Sample
from usct_edge.training.a2a.fitting import paper_steps as paper_fit
from usct_edge.training.a2a.models import paper
from usct_edge.training.a2a.models.complex_layers import ComplexConv, ModReLU
from usct_edge.training.shared.devices import choose_device

SIZE = 96
CASES = (4, 0), (8, 20)


def block(inputs, outputs, activation=lambda _: nn.ReLU(), norm=nn.Identity):
    return nn.Sequential(
        *(
            layer
            for n in (inputs, outputs)
            for layer in (ComplexConv(n, outputs), norm(2 * outputs), activation(2 * outputs))
        )
    )


def fixed_order(count):
    """The identity and the reversal, by turns."""
    fixed_order.turn = not getattr(fixed_order, "turn", False)
    return torch.arange(count) if fixed_order.turn else torch.arange(count).flip(0)


CHOICES = {
    "ReLU, no normalisation": {},
    "leaky ReLU": {"activation": lambda _: nn.LeakyReLU(0.2)},
    "modReLU": {"activation": ModReLU},
    "modReLU, input RMS 0.3": {"activation": ModReLU, "patches": [(paper.PaperA2A, "input_rms", 0.3)]},
    "batch normalisation": {"norm": nn.BatchNorm2d},
    "instance normalisation": {"norm": partial(nn.InstanceNorm2d, affine=True)},
    "learning rate 1e-4": {"rate": 1e-4},
    "learning rate 3e-3": {"rate": 3e-3},
    "L2 1e-3": {"patches": [(paper_fit, "L2", 1e-3)]},
    "input RMS 0.1": {"patches": [(paper.PaperA2A, "input_rms", 0.1)]},
    "input RMS 0.1, L2 1e-3": {"patches": [(paper.PaperA2A, "input_rms", 0.1), (paper_fit, "L2", 1e-3)]},
    "input RMS 5": {"patches": [(paper.PaperA2A, "input_rms", 5.0)]},
    "pooling each part": {"patches": [(paper, "max_pool", lambda x, tie: nn.functional.max_pool2d(x, 2))]},
    "one fixed pair of orders": {"patches": [(torch, "randperm", fixed_order)]},
    "50 steps": {"patches": [(paper_fit, "MAX_STEPS", 50)]},
    "600 steps": {"patches": [(paper_fit, "MIN_FALL", -1.0), (paper_fit, "MAX_STEPS", 600)]},
}


def trial(iq, patches=(), rate=paper_fit.LEARNING_RATE, **layers):
    with ExitStack() as changes:
        for change in patches:
            changes.enter_context(patch.object(*change))
        torch.manual_seed(0)
        network = paper.PaperA2A(len(iq), partial(block, **layers)).to(choose_device("auto"))
        steps = paper_fit.fit_paper(network, [Sample(iq).pairs.to(choose_device("auto"))], rate)
        return denoised(network, iq).mean(0), steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--choices", nargs="+", choices=CHOICES, default=CHOICES, help="Measure only these.")
    arguments = parser.parse_args()
    results = Results(arguments.output / "choices.json")
    for apertures, snr_db in CASES:
        scene = scan("star", apertures, SIZE)
        iq = noisy(scene, snr_db)
        for name in ("plain compound", *arguments.choices):
            if not results.where(**(case := {"apertures": apertures, "snr": snr_db, "choice": name})):
                began = time.perf_counter()
                image, steps = trial(iq, **CHOICES[name]) if name in CHOICES else (iq.mean(0), 0)
                results.add(case, {"seconds": time.perf_counter() - began, "steps": steps} | scored(image, scene))
                print(results.rows[-1], flush=True)
    scores = "error_db", "cnr_db", "gcnr", "snr_db"
    rows = [
        [
            name,
            *(" / ".join(results.mean(s, choice=name, apertures=n, snr=db) for s in scores) for n, db in CASES),
            results.mean("steps", choice=name),
        ]
        for name in ("plain compound", *CHOICES)
    ]
    (arguments.output / "choices.md").write_text(
        f"# The published A2A's open choices\n\nFrom `a2a_choices.py`. Each cell is {' / '.join(scores)}.\n\n"
        + table(["choice", *(f"N={n}, {db} dB" for n, db in CASES), "steps"], rows)
    )
