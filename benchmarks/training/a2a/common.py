"""What the A2A benchmarks share: scenes, fitted denoisers, results that survive an interruption, and tables."""

import json
import platform
from functools import cache

import numpy as np
import torch

from usct_edge.runtime.core.files import atomic_write
from usct_edge.runtime.models.a2a.checks import as_pairs
from usct_edge.training.a2a.data.samples import Sample
from usct_edge.training.a2a.fitting.fit import fit
from usct_edge.training.a2a.scoring import metrics
from usct_edge.training.a2a.simulation.scan import Scan
from usct_edge.training.shared.devices import choose_device


@cache
def scan(phantom, apertures, size=192, seed=0):
    return Scan(phantom, apertures, size, seed)


def noisy(scene, snr_db):
    """The same noise each time."""
    scene.rng = np.random.default_rng(1)
    return scene.noisy(snr_db)


@torch.no_grad()
def denoised(network, iq):
    pairs = torch.tensor(as_pairs(iq.astype(np.complex64)), device=next(network.parameters()).device)
    return torch.view_as_complex(network.eval()(pairs)["denoised"].contiguous()).numpy(force=True)


def fitted(iq, preset="edge"):
    return fit([Sample(iq)], preset, device=choose_device("auto"))


def scored(image, scene):
    regions = {name.removeprefix("roi_"): mask for name, mask in scene.regions.items()}
    return metrics.scores(image, regions, scene.clean.mean(0), scene.grid)


def hardware():
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


class Results:
    """Rows in a JSON file. One that is already there is not measured again."""

    def __init__(self, path):
        self.path, self.rows = path, json.loads(path.read_text()) if path.exists() else []

    def where(self, **case):
        return [row for row in self.rows if case.items() <= row.items()]

    def add(self, case, found):
        self.rows.append(case | {name: round(float(value), 4) for name, value in found.items()} | {"on": hardware()})
        atomic_write(self.path, ("[\n" + ",\n".join(map(json.dumps, self.rows)) + "\n]\n").encode())

    def mean(self, score, **case):
        values = [row[score] for row in self.where(**case) if score in row]
        return (
            f"{np.mean(values):.{3 if score in ('gcnr', 'ssim') else 2 if score in ('wire_mm', 'seconds') else 1}f}"
            if values
            else ""
        )


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)) + "\n"
