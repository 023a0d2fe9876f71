"""How long each solver takes, and how far it is from reference waveforms on each path, direct wave muted.

python -m benchmarks.training.mux.solvers WAVEFORMS.npz MAP.npy
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d

from usct_edge.runtime.models.mux.frames import by_path, open_frames
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.data.dataset import read_map
from usct_edge.training.mux.models.tuning import DEFAULT
from usct_edge.training.mux.simulation import fast_solver, reference_solver


def errors(frame, reference, geometry):
    """Each path's relative L2 error. Echo paths count from 3.5 us after a direct wave at 1400 m/s."""
    kept = np.arange(geometry.samples)[:, None] / geometry.rate_mhz > geometry.arrival_us(1400)[:, :, None] + 3.5
    kept[geometry.through_paths] = True
    paths = zip(frame - reference, reference, kept, strict=True)
    return ", ".join(f"{np.linalg.norm(error[k]) / np.linalg.norm(whole[k]):.1%}" for error, whole, k in paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("waveforms", type=Path)
    parser.add_argument("map", type=Path)
    parser.add_argument("--fine", action="store_true", help="Also run the two finer grids, which take minutes.")
    arguments, geometry = parser.parse_args(), Geometry()
    with open_frames(arguments.waveforms, geometry) as frames:
        reference = by_path(frames[0], geometry).astype(np.float32)
    sos, width = read_map(arguments.map, geometry), DEFAULT.smoothing_periods * geometry.rate_mhz

    def deepwave(name):
        return reference_solver.simulate(torch.from_numpy(sos), geometry, reference_solver.FIDELITIES[name]).numpy()

    solvers = {"fast": lambda: fast_solver.simulate(sos, geometry), "Deepwave on that grid": partial(deepwave, "fast")}
    solvers |= {name: partial(deepwave, name) for name in ("medium", "fine") if arguments.fine}
    torch.set_num_threads(1)
    solvers["fast"]()  # compiles its kernels
    print("| Solver | Seconds on one core | Whole band | The band that `edge` sees |\n| --- | --- | --- | --- |")
    for name, solve in solvers.items():
        began = time.perf_counter()
        frame = solve()
        seconds = time.perf_counter() - began
        in_band = errors(*(gaussian_filter1d(x, width, axis=2) for x in (frame, reference)), geometry)
        print(f"| {name} | {seconds:.2f} | {errors(frame, reference, geometry)} | {in_band} |", flush=True)


if __name__ == "__main__":
    main()
