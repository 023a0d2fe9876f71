"""A service as a process of its own, and updates made without PyTorch, for the cart's benchmarks and tests."""

import copy
import json
import re
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from tests.support.iq_scenes import scene
from usct_edge.runtime import Client
from usct_edge.runtime.backends.session import open_session
from usct_edge.runtime.bundled import SAMPLE, model_path
from usct_edge.runtime.core.manifest import METADATA_KEY, Tensor, decode
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.models.a2a.engine import A2AEngine
from usct_edge.runtime.models.a2a.manifest import A2AManifest
from usct_edge.runtime.probes.acquisition import UNKNOWN
from usct_edge.runtime.probes.update import Update, sealed

COMMAND = sys.executable, "-m", "usct_edge.runtime.cli"


class Service:
    """`usct-edge run` on a free port. Its results go to `folder`/`output`, and its store lies in `folder`."""

    def __init__(self, folder, engine, *options, output="out", stdin=subprocess.DEVNULL, **client):
        self.folder, self.output, self.errors = Path(folder), Path(folder) / output, Path(folder) / f"{output}.txt"
        places = "--port", 0, "--output", self.output, "--store", self.folder / "store", "--format", "none"
        with self.errors.open("w") as errors:
            arguments = [*COMMAND, "run", *map(str, ("--engine", engine, *places, *options))]
            self.process = subprocess.Popen(arguments, stdin=stdin, stdout=subprocess.PIPE, stderr=errors)
        found = re.search(r"(https?)://.*:(\d+) ", self.process.stdout.readline().decode())
        if not found:
            raise RuntimeError(self.errors.read_text())
        self.url, self.port = f"{found[1]}://127.0.0.1:{found[2]}", int(found[2])
        self.client = Client(self.url, **client)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def stop(self):
        """Returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def log(self):
        return [json.loads(line) for line in (self.output / "frames.jsonl").read_text().splitlines()]

    def active(self):
        return self.client.status()["weights"]["active"]


def eventually(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)
    return value


@cache
def _bundled():
    model = onnx.load(model_path("a2a", ".onnx"))
    text = next(entry.value for entry in model.metadata_props if entry.key == METADATA_KEY)
    return model, decode(text, A2AManifest, Path())


@cache
def variant(number, gain=1.0):
    """The bundled denoiser with other adaptable weights: those, and a function that gives its outputs."""
    (model, manifest), rng = copy.deepcopy(_bundled()), np.random.default_rng(number)
    weights = {name: tensor.values.copy() for name, tensor in manifest.adaptable.items()}
    side = rng.uniform(0.03, 0.25)
    weights["network.kernels.0"][:, 0, 4:7, 0] = gain * np.array([side, 1 - 2 * side, side])
    weights["network.anatomy.head.2.bias"][2] -= rng.uniform(0.5, 1)
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.raw_data = weights[tensor.name].tobytes()
    session = open_session(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return weights, lambda pairs: dict(zip(names, session.run(names, {"iq": pairs}), strict=True))


def made_update(number, probe, parent, gain=1.0, **changes):
    """What a trainer would send, had its fit come to `variant(number)`."""
    (weights, outputs), manifest = variant(number, gain), _bundled()[1]
    adaptable = {name: Tensor.of(values) for name, values in weights.items()}
    answer = selftest.record(outputs(A2AEngine.test_frame(manifest)))
    fields = {"base_sha256": manifest.base_sha256, "adaptable": adaptable, "answer": answer} | changes
    return sealed(Update(probe, parent=parent, provenance={"variant": number}, **{"acquisition": UNKNOWN} | fields))


def spoiled_updates(probe, parent):
    """Each way for an update to be bad, with words from its refusal."""
    good, weights = made_update(0, probe, parent), variant(0)[0]
    tensors = {name: Tensor.of(values) for name, values in weights.items()}
    bias, at = "network.anatomy.head.2.bias", good.index(b'"data":"') + 20
    others_answer = selftest.record(variant(1)[1](A2AEngine.test_frame(_bundled()[1])))
    return {
        "empty": (b"", "cut short"),
        "cut": (good[: len(good) // 2], "cut short"),
        "corrupt": (good[:at] + (b"B" if good[at : at + 1] == b"A" else b"A") + good[at + 1 :], "hash"),
        "later": (good.replace(b'"format_version":2', b'"format_version":3'), "later release"),
        "NaN": (made_update(0, probe, parent, adaptable=tensors | {bias: Tensor.of(np.full(3, np.nan))}), "NaN"),
        "misshapen": (made_update(0, probe, parent, adaptable=tensors | {bias: Tensor.of(np.ones(4))}), "another net"),
        "foreign": (made_update(0, probe, parent, base_sha256="0" * 64), "another network"),
        "wrong probe": (made_update(0, "another probe", parent), "not in use"),
        "wrong spacing": (made_update(0, probe, parent, acquisition="1 x 1 mm"), "fitted at 1 x 1 mm"),
        "stale": (made_update(0, probe, "0" * 64), "no longer active"),
        "unanswered": (made_update(0, probe, parent, answer={}), "lacks the trainer's"),
        "wrongly answered": (made_update(0, probe, parent, answer=others_answer), "does not reproduce"),
        "darkening": (made_update(0, probe, parent, gain=0.0), "brightest part"),
        "blinding": (made_update(0, probe, parent, gain=30.0), "brightest part"),
    }


def full_frames(model, count, seed=0):
    """Frames of the papers' sizes, all different: the bundled scan as float32, or 8 x 512 x 512 IQ in white noise."""
    rng = np.random.default_rng(seed)
    if model == "mux":
        with np.load(SAMPLE) as sample:
            return [sample["waveforms"] * np.float32(rng.uniform(1, 2)) for _ in range(count)]
    return [scene(8, 5, (512, 512), seed + number)[0] for number in range(count)]
