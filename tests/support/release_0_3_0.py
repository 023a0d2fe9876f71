"""Run under release 0.3.0's own code: it stores one of everything in the current folder, with its answers."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from usct_edge.runtime import load
from usct_edge.runtime.bundled import SAMPLE, model_path
from usct_edge.runtime.cli import main
from usct_edge.runtime.geometry import read_geometry
from usct_edge.runtime.job import Job
from usct_edge.runtime.mux.synthetic import synthetic_frame
from usct_edge.runtime.updates.keeper import Keeper
from usct_edge.training.a2a.adapting import update_of
from usct_edge.training.a2a.checkpoint import A2ACheckpoint
from usct_edge.training.a2a.fitting import Sample, fit
from usct_edge.training.a2a.paper import PaperA2A
from usct_edge.training.mux.checkpoint import MUX_PRESETS, MuxCheckpoint
from usct_edge.training.reference import TorchBackend

torch.manual_seed(0)
small, iq = read_geometry(Path(sys.argv[1])), np.load("iq.npy")
waveforms, pairs = np.load(SAMPLE)["waveforms"], iq[..., None].view(np.float32)
fitted = fit([Sample(iq)], probe="P")
fitted.save(Path("a2a-edge.pt"))
A2ACheckpoint("paper", PaperA2A(len(iq)), {}, None, iq.shape).save(Path("a2a-paper.pt"))
MuxCheckpoint("paper", MUX_PRESETS["paper"](small), {}).save(Path("mux-paper.pt"))
Path("mux-edge.pt").write_bytes(model_path("mux", ".pt").read_bytes())
main(["export", "onnx", "a2a-edge.pt", "--output", "a2a.onnx"], standalone_mode=False)
Path("mux.onnx").write_bytes(model_path("mux", ".onnx").read_bytes())

answers = {"mux.onnx": load("mux", "cpu")(waveforms).sos, "a2a.onnx": load("a2a.onnx", "cpu")(iq).iq}
for name, frame in (
    ("mux-edge", waveforms),
    ("mux-paper", synthetic_frame(small)),
    ("a2a-edge", pairs),
    ("a2a-paper", pairs),
):
    answers[f"{name}.pt"] = TorchBackend(Path(f"{name}.pt")).run(frame)["sos" if "mux" in name else "denoised"]

keeper = Keeper(load("a2a", "cpu"), "P", Path("store"))
job = Job("scan", 0, iq, probe="P")
job.number = 0
job.accept(keeper.engine(iq), keeper.serving("P").weights)
keeper.remember(job)
keeper.offer(update_of(fitted, job.weights))
answers["store"] = keeper.serving("P").engine(iq).iq
np.savez("answers.npz", waveforms=waveforms, **answers)

frames = np.stack([waveforms] * 3)
frames[1, [3, 13]] = 0
frames[2, 10:30, :, :100] = 0
np.save("frames.npy", frames)
for command in ("run --engine mux --input frames.npy --output run --format none", "report run --json --output old.png"):
    with open("report.json", "w") as sys.stdout:  # noqa: PTH123
        try:
            main(command.split())
        except SystemExit as end:
            assert end.code in (0, 1)
assert json.loads(Path("report.json").read_text())["frames"] == {"ok": 1, "degraded": 1, "rejected": 1}
