"""Weights that any release can make again, and the maps that commit 09c1f7a gave with them.

To make the answers, run this file with that commit installed.
"""

from pathlib import Path

import numpy as np
import torch

ANSWERS = Path(__file__).with_name("maps-0.3.0.npz")


def seeded(state):
    """Return a state dictionary of the same names and shapes."""
    random, weights = np.random.RandomState(0), {}  # NumPy promises that this generator's numbers never change.
    for name, values in sorted(state.items()):
        drawn = random.standard_normal(tuple(values.shape))
        if values.ndim > 1:
            drawn /= values[0].numel() ** 0.5
        else:
            drawn = 0.1 * drawn + name.endswith(("running_var", "weight"))
        weights[name] = torch.tensor(drawn).to(values.dtype)
    return weights


if __name__ == "__main__":
    from usct_edge.runtime.geometry import read_geometry
    from usct_edge.runtime.mux.synthetic import synthetic_frame
    from usct_edge.training.mux.checkpoint import MUX_PRESETS

    geometry, maps = read_geometry(Path(__file__).parents[1] / "small.toml"), {}
    for preset, kind in MUX_PRESETS.items():
        network = kind(geometry).eval()
        network.load_state_dict(seeded(network.state_dict()))
        maps[preset] = network(torch.tensor(synthetic_frame(geometry))[None])["sos"][0, ::4, ::4].detach().numpy()
    np.savez(ANSWERS, **maps)
