"""Our counterpart of the A2A paper's Tables 3 and 4, with what darkening cannot raise beside them. It resumes.

python -m benchmarks.training.a2a.tables --output benchmarks/results/a2a
"""

import argparse
import time
from itertools import product
from pathlib import Path

from benchmarks.training.a2a.common import Results, denoised, fitted, noisy, scan, scored, table
from benchmarks.training.a2a.rivals import RIVALS
from usct_edge.training.a2a.models.checkpoint import starting_weights

METHODS = {
    "plain": lambda iq: iq.mean(0),
    "edge": lambda iq: denoised(fitted(iq).network, iq).mean(0),
    "edge, unfitted": lambda iq: denoised(starting_weights(), iq).mean(0),
    "paper": lambda iq: denoised(fitted(iq, "paper").network, iq).mean(0),
    **RIVALS,
}
SHAPES, LEVELS = ("star", "circle"), (0, 10, 20, 30)
SIZE = 128
# Each shape meets 4 and 8 sub-apertures at alternate levels, so every row of either table holds both numbers.
CASES = [(shape, 4 + 4 * ((s + n) % 2), level) for s, shape in enumerate(SHAPES) for n, level in enumerate(LEVELS)]
CASES += [(scene, 4, 10) for scene in ("lesions", "wires", "cysts")]
SCORES = "cnr_db", "gcnr", "snr_db", "psnr_db", "ssim", "error_db"


def measure(results, methods):
    for (phantom, apertures, snr_db), method in product(CASES, methods):
        case = {"scene": phantom, "table": phantom in SHAPES, "apertures": apertures, "snr": snr_db, "method": method}
        if not results.where(**case):
            scene = scan(phantom, apertures, SIZE)
            iq, began = noisy(scene, snr_db), time.perf_counter()
            image = METHODS[method](iq)
            results.add(case, {"seconds": time.perf_counter() - began} | scored(image, scene))
            print(results.rows[-1], flush=True)


def report(results):
    def rows(scores, name, values):
        cells = ((score, value, {name: value, "table": True}) for score in scores for value in values)
        return [
            [score, value, *(results.mean(score, method=m, **case) for m in METHODS)] for score, value, case in cells
        ]

    extra = ("lesions", "faint_db"), ("wires", "wire_mm"), ("cysts", "gcnr")
    kept = [[score, scene, *(results.mean(score, method=m, scene=scene) for m in METHODS)] for scene, score in extra]
    truth = [f"{scored(scan(scene, 4, SIZE).clean.mean(0), scan(scene, 4, SIZE))[score]:.2f}" for scene, score in extra]
    return "\n".join(
        [
            "# A2A against its rivals\n\nMade by `benchmarks.training.a2a.tables`.\n"
            "docs/benchmarks.md has the method.\n",
            "## By noise level (the paper's Table 3)\n",
            table(["score", "SNR (dB)", *METHODS], rows(SCORES, "snr", LEVELS)),
            "## By shape (the paper's Table 4)\n",
            table(["score", "scene", *METHODS], rows(SCORES, "scene", SHAPES)),
            "## What is kept, with 4 sub-apertures at 10 dB\n",
            table(
                ["score", "scene", *METHODS, "noise-free"],
                [[*row, true] for row, true in zip(kept, truth, strict=True)],
            ),
            "## Time for one frame, fitting included\n",
            table(
                ["method", "seconds", "on"],
                [[m, results.mean("seconds", method=m), results.where(method=m)[0]["on"]] for m in METHODS],
            ),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="Measure only these.")
    arguments = parser.parse_args()
    results = Results(arguments.output / "tables.json")
    measure(results, arguments.methods)
    if len(results.rows) == len(CASES) * len(METHODS):
        (arguments.output / "tables.md").write_text(report(results))
