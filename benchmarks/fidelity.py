"""How far each solver setting is from reference waveforms of the same map, on each path, direct wave muted.

python benchmarks/fidelity.py WAVEFORMS.npz MAP.npy
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d

from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.mux.frames import by_path, open_frames
from usct_edge.training.mux.dataset import read_map
from usct_edge.training.mux.models.blocks import SMOOTHING_PERIODS
from usct_edge.training.mux.solver import FIDELITIES, simulate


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
    arguments, geometry = parser.parse_args(), Geometry()
    with open_frames(arguments.waveforms, geometry) as frames:
        reference = by_path(frames[0], geometry).astype(np.float32)
    sos, width = torch.from_numpy(read_map(arguments.map, geometry)), SMOOTHING_PERIODS * geometry.rate_mhz
    print("| Setting | Seconds | Whole band | The band that `edge` sees |\n| --- | --- | --- | --- |")
    for name, fidelity in reversed(FIDELITIES.items()):
        began = time.perf_counter()
        frame = simulate(sos, geometry, fidelity).numpy()
        seconds = time.perf_counter() - began
        in_band = errors(*(gaussian_filter1d(x, width, axis=2) for x in (frame, reference)), geometry)
        print(f"| {name} | {seconds:.0f} | {errors(frame, reference, geometry)} | {in_band} |", flush=True)


if __name__ == "__main__":
    main()
