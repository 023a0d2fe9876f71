"""A2A's fitting and inference on an 8 x 512 x 512 frame, side by side. Use a quiet machine.

python -m benchmarks.training.a2a.speed                     inference, and the edge fit
python -m benchmarks.training.a2a.speed --paper-steps 1000  the paper's fit too, to its plateau: many minutes on a CPU
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.runtime.mux_speed import side_by_side
from benchmarks.training.a2a.common import denoised, fitted, hardware, noisy, scan, scored
from usct_edge.export.to_onnx import export_onnx
from usct_edge.runtime import load
from usct_edge.runtime.core import timing
from usct_edge.runtime.models.a2a.checks import as_pairs
from usct_edge.training.a2a.fitting import paper_steps as paper_fit
from usct_edge.training.a2a.models.paper import PaperA2A
from usct_edge.training.registry import open_checkpoint

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paper-steps", type=int, default=0)
    paper_fit.MAX_STEPS = parser.parse_args().paper_steps
    scene = scan("star", 8, 512)
    iq, fits = noisy(scene, 10), {}
    print(hardware(), "plain compound:", scored(iq.mean(0), scene))
    for preset in ("edge", "paper")[: 1 + bool(paper_fit.MAX_STEPS)]:
        began = time.perf_counter()
        fits[preset] = fit = fitted(iq, preset)
        print(f"{preset} fit: {time.perf_counter() - began:.2f} s", fit.provenance, flush=True)
        print(scored(denoised(fit.network, iq).mean(0), scene), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        fits["edge"].save(checkpoint := Path(folder, "a2a.pt"))
        export_onnx(checkpoint, checkpoint.with_suffix(".onnx"))
        engine, eager = load(checkpoint.with_suffix(".onnx"), "cpu"), open_checkpoint(checkpoint)
    paper, pool = torch.no_grad()(PaperA2A(8).frozen().eval()), timing.cold_pool(lambda _: as_pairs(iq))
    side_by_side(
        {
            "edge: engine(frame), to IQ and B-mode": (engine, pool),
            "edge in eager PyTorch": (eager.run, pool),
            "the paper's anatomy branch in PyTorch": (lambda frame: paper(torch.from_numpy(frame)), pool),
            "reading the frame once": (lambda frame: frame.max(), pool),
        }
    )
