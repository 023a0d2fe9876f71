"""Our counterpart of the paper's Tables 2 and 3 and Figure 4: every network on the same data for the same time.

    python -m benchmarks.training.mux.robustness --data phantoms --seconds 25 --output robustness

Results are kept as they come, and a second call with the same --output goes on from them.
"""

import argparse
import copy
import gc
import json
import math
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.training.mux import rivals
from usct_edge.runtime.core.files import atomic_write
from usct_edge.training.mux.data.batches import Batches
from usct_edge.training.mux.data.dataset import open_dataset
from usct_edge.training.mux.data.stated_geometry import geometry_of
from usct_edge.training.mux.fitting.frame_feed import FrameFeed
from usct_edge.training.mux.fitting.trainer import DivergedError, Schedule, Trainer
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.paper import PaperMux
from usct_edge.training.mux.scoring.curves import curves
from usct_edge.training.mux.scoring.sweep import sweep
from usct_edge.training.mux.simulation.faults import chosen_scenarios, everyday_faults
from usct_edge.training.shared.devices import choose_device

NETWORKS = {
    "edge": EdgeMux,
    "InversionNet": rivals.InversionNet,
    "paper": PaperMux,
    "ViT-Inversion": rivals.VitInversion,
}
ABLATIONS = {
    "without transducer attention": rivals.WithoutTransducerAttention,
    "without decoder cross-attention": rivals.WithoutCrossAttention,
}
TUNING_SHARE = 0.2  # of the training time, for each rate tried
FINE_TUNING_SHARE = 0.4


class Contest:
    def __init__(self, arguments):
        self.arguments, self.device = arguments, choose_device("auto")
        self.geometry = geometry_of(arguments.data, None)
        data, held = open_dataset(arguments.data, self.geometry), arguments.held_out
        parts = slice(-held - held // 2), slice(-held - held // 2, -held), slice(-held, None)
        self.training, self.validation, self.test = (Batches(data.part(part), self.device) for part in parts)

    def train(self, network, rate, share=1.0, faults=None):
        """Returns the validation MAE."""
        gc.collect()  # frees the last run's CUDA graph
        cuda, seconds = self.device.type == "cuda", share * self.arguments.seconds
        schedule = Schedule(0, self.arguments.batch, rate, seconds=seconds, mixed_precision=cuda, reports=1)
        faults = faults or (everyday_faults if network.trains_with_faults else None)
        trainer = Trainer(network, FrameFeed(self.training, faults), schedule)
        try:
            mae = trainer.fit(self.validation).mae
        except DivergedError:
            mae = math.inf
        self.steps = trainer.progress.step
        return mae if math.isfinite(mae) else math.inf

    def fresh(self, kind):
        torch.manual_seed(0)
        return kind(self.geometry)

    def tune(self, kind):
        """Three rates a factor of 3 apart, and one more beyond an end if the best lies there."""
        rates = [kind.learning_rate * factor for factor in (1 / 3, 1, 3)]
        tried = {rate: self.train(self.fresh(kind), rate, TUNING_SHARE) for rate in rates}
        if beyond := {rates[0]: rates[0] / 3, rates[2]: rates[2] * 3}.get(min(tried, key=tried.get)):
            tried[beyond] = self.train(self.fresh(kind), beyond, TUNING_SHARE)
        return min(tried, key=tried.get), {f"{rate:.1e}": round(mae, 1) for rate, mae in sorted(tried.items())}

    def score(self, network, rate, tried=None):
        cases = chosen_scenarios("S1,S2,S3,S4", self.geometry)
        swept = sweep(lambda case, frames, *_: network(frames)["sos"], self.test, cases, batch=32)
        return {
            "parameters": sum(weights.numel() for weights in network.parameters()),
            "learning_rate": rate,
            "validation_mae_by_rate": tried,
            "steps": self.steps,
            "scores": {"/".join(case): asdict(scores) for case, scores in swept.items()},
        }

    def entries(self, done):
        for name, kind in NETWORKS.items():
            if name in done and (kind is not rivals.InversionNet or "Inv-FT" in done):
                continue
            rate, tried = self.tune(kind)
            self.train(network := self.fresh(kind), rate)
            yield name, self.score(network, rate, tried)
            if kind is rivals.InversionNet:
                self.train(network := copy.deepcopy(network), rate / 3, FINE_TUNING_SHARE, rivals.fine_tuning_faults)
                yield "Inv-FT", self.score(network, rate / 3)
        for name, kind in ABLATIONS.items():
            if name not in done:
                self.train(network := self.fresh(kind), done["paper"]["learning_rate"])
                yield name, self.score(network, done["paper"]["learning_rate"])


def table(heads, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in (heads, ["---"] * len(heads), *rows))


def write_tables(results, folder):
    models = results["models"]
    main = [name for name in ("InversionNet", "Inv-FT", "ViT-Inversion", "paper", "edge") if name in models]
    columns = {"mae": ("MAE", ".1f"), "soft_mae": ("soft MAE", ".1f"), "ssim": ("SSIM", ".4f"), "pcc": ("PCC", ".3f")}
    pairs = [(case, key) for case in ("clean/", "S4/moderate") for key in columns]
    comparison = table(
        ["Model", "Parameters", *(f"{case.split('/')[0]} {columns[key][0]}" for case, key in pairs)],
        [
            [name, f"{models[name]['parameters'] / 1e6:.2f}M"]
            + [format(models[name]["scores"][case][key], columns[key][1]) for case, key in pairs]
            for name in main
        ],
    )
    cases = [case for case in models["paper"]["scores"] if case.startswith(("clean", "S1"))]
    ablation = table(
        ["MAE", *(case.replace("/", " ").strip() for case in cases)],
        [[name, *(f"{models[name]['scores'][case]['mae']:.1f}" for case in cases)] for name in ("paper", *ABLATIONS)],
    )
    (folder / "tables.md").write_text(text := f"{comparison}\n\n{ablation}\n")
    errors = {name: {tuple(case.split("/")): s["mae"] for case, s in models[name]["scores"].items()} for name in main}
    curves(errors, "MAE (m/s)").savefig(folder / "robustness.png", dpi=80)
    print(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=25, help="of training, for each network")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--held-out", type=int, default=192, help="test frames; half as many more choose the rates")
    arguments = parser.parse_args()
    path = arguments.output / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {"models": {}}
    if not {*NETWORKS, *ABLATIONS, "Inv-FT"} <= set(results["models"]):
        contest = Contest(arguments)
        setting = {
            "device": torch.cuda.get_device_name() if contest.device.type == "cuda" else "cpu",
            "torch": torch.__version__,
            "frames": {name: len(getattr(contest, name)) for name in ("training", "validation", "test")},
            "seconds": arguments.seconds,
            "batch": arguments.batch,
        }
        if results.setdefault("setting", setting) != setting:
            parser.error(f"{path} is from another setting: {results['setting']}")
        for name, entry in contest.entries(results["models"]):
            results["models"][name] = entry
            atomic_write(path, json.dumps(results, indent=1).encode())
            print(f"{name}: {entry['steps']} steps, MAE {entry['scores']['clean/']['mae']:.1f} m/s", flush=True)
    write_tables(results, arguments.output)


if __name__ == "__main__":
    main()
