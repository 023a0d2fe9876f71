"""`edge` on measured IQ, with noise added so that the file itself is the answer.

python -m benchmarks.training.a2a.measured iq-lesions.npz iq-disk.npz --picture measured.png
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from benchmarks.training.a2a.common import denoised, fitted, table
from benchmarks.training.a2a.rivals import local_wiener
from usct_edge.runtime import open_iq
from usct_edge.runtime.models.a2a.figures import side_by_side
from usct_edge.training.a2a.scoring import metrics
from usct_edge.training.a2a.scoring.regions import scored_regions

NOISES = {"white, 0 dB": (0, 0), "white, 10 dB": (10, 0), "smoothed, 0 dB": (0, 1), "none": (200, 0)}
PATCH = 6  # pixels, the standard deviation of the window that levels are compared over


def with_noise(iq, snr_db, blur):
    """The ratio is of mean powers over the whole frame. Smoothing puts most of the noise in the echoes' own band."""
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(*iq.shape, 2)), (0, blur, blur, 0)) @ [1, 1j]
    return (iq + noise * iq.std() / noise.std() * 10 ** (-snr_db / 20)).astype(np.complex64)


def level_changes_db(image, truth, noise_power):
    """The most that a patch above the noise was dimmed, and the most that any patch stands above both."""
    got, true = (gaussian_filter(abs(each) ** 2, PATCH) for each in (image, truth))
    return 10 * np.log10([(got / true)[true > noise_power].min(), (got / np.maximum(true, noise_power)).max()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()
    rows, pictures, grids = [], [], []
    for path in arguments.files:
        with open_iq(path) as frames:
            iq, regions = frames[0], scored_regions(frames, None, ())
        pictures.append({"as measured": iq.mean(0)})
        grids.append(frames.grid)
        for name, noise in NOISES.items():
            given = with_noise(iq, *noise)
            fit = fitted(given)
            images = given.mean(0), local_wiener(given), denoised(fit.network, given).mean(0)
            scores = [metrics.scores(image, regions, iq.mean(0)) for image in images]
            changes = level_changes_db(images[2], iq.mean(0), (given - iq).mean(0).var())
            rows.append(
                [
                    path.stem,
                    name,
                    " / ".join(f"{found['error_db']:.1f}" for found in scores),
                    " / ".join(f"{found['gcnr']:.2f}" for found in scores if "gcnr" in found),
                    f"{changes[0]:+.1f} to {changes[1]:+.1f}",
                    f"{fit.provenance['held_out_gain_db']:+.3f}",
                ]
            )
            pictures[-1] |= {f"noise: {name}": images[0]} if name.startswith("white") else {}
            pictures[-1] |= {f"edge, from {name}": images[2]} if not noise[1] else {}
    header = (
        "file",
        "noise",
        "error (dB): plain / Wiener / edge",
        "gCNR",
        "edge's patch levels (dB)",
        "held-out gain (dB)",
    )
    print(table(header, rows))
    if arguments.picture:
        side_by_side(pictures, grids, 2.8).savefig(arguments.picture, dpi=100)
