"""A model, a back end and a format, each from this one file and one registration, through the commands."""

import json
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import ClassVar
from urllib.request import ProxyHandler, build_opener

import numpy as np
import torch

from tests.support import doubles
from usct_edge.export.criteria.base import Criteria
from usct_edge.export.criteria.registry import CRITERIA
from usct_edge.runtime import Client, load
from usct_edge.runtime.backends.onnx import open_onnx
from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.commands.assembly import Run
from usct_edge.runtime.core.image import Image, Scale
from usct_edge.runtime.core.manifest import Budget, Manifest
from usct_edge.runtime.core.outputs import POWER, Measure, Output, Role
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.models import loading
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.models.mux.frames import Stack
from usct_edge.runtime.models.registry import MODELS, model_of
from usct_edge.runtime.probes.roster import Roster
from usct_edge.runtime.readers import arrays
from usct_edge.runtime.service.access import Access
from usct_edge.runtime.stream.shutdown import Shutdown
from usct_edge.runtime.writers.formats import SHARED, FileFormat
from usct_edge.training.registry import CHECKPOINTS
from usct_edge.training.shared.checkpoint import Checkpoint

SHAPE = 20, 30


class GainManifest(Manifest, tag="gain", kw_only=True):
    input_name = "samples"
    outputs: ClassVar = {"scaled": Output(Role.IMAGE, "V", Measure.ABSOLUTE), POWER: Output(Role.READING, "")}


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.zeros(SHAPE[1], SHAPE[1]))

    def forward(self, samples):
        power = samples.square().mean().reshape(1)
        return {"scaled": samples / power.sqrt() @ self.gain, POWER: power}


class GainCheckpoint(Checkpoint):
    kind = "gain"
    made_for: ClassVar = {}

    @classmethod
    def untrained(cls, content):
        return cls(content["preset"], Gain(), content["provenance"])

    def deployed(self):
        return self.network, GainManifest(**self.described())


@dataclass
class Scaled:
    array: np.ndarray
    latency_ms, verdict, health = 0, "ok", property(lambda self: self)

    def as_json(self):
        return {"verdict": self.verdict}

    def image(self, grid=None):
        return Image(
            self.array, grid, Scale("Scaled", "1", 0, 3, bytes(np.arange(253, dtype="u1").repeat(3)), (0, 3), 1e-3)
        )

    def unprocessed(self, samples, grid):
        return None


class GainEngine(Engine):
    sample_axes = "row, column"

    @staticmethod
    def test_frame(manifest):
        return np.ones(SHAPE, np.float32)

    def prepared(self, frame):
        return np.asarray(frame)

    def __call__(self, frame):
        return Scaled(self.outputs(self.prepared(frame))["scaled"])


class GainModel(Model):
    manifest_type, engine_type = GainManifest, GainEngine

    @contextmanager
    def open_frames(self, path, key=None, axes=None):
        with arrays.open_arrays(path) as found:
            yield Stack(path, found[""], [SHAPE])

    def is_stack(self, shape, dtype):
        return len(shape) == 3


class GainCriteria(Criteria):
    budget = Budget(0.01, 0.05)

    def damaged(self, frame, rng):
        return frame * rng.integers(2, size=SHAPE).astype(np.float32)

    def _synthetic(self, rng):
        return rng.random((3, *SHAPE), np.float32)


def read_csv(path):
    return nullcontext({"": np.loadtxt(path, delimiter=",")})


def write_csv(stream, served):
    np.savetxt(stream, served.image.values, delimiter=",")


def open_alias(path, options):
    return open_onnx(model_path(path.stem, ".onnx"), options)


def test_a_third_model_is_exported_calibrated_and_served_in_formats_of_its_users_own(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "gain", lambda: GainModel)
    monkeypatch.setitem(CHECKPOINTS, "gain", lambda: GainCheckpoint)
    monkeypatch.setitem(CRITERIA, "gain", lambda: GainCriteria)
    monkeypatch.setitem(arrays.OPENERS, ".csv", read_csv)
    monkeypatch.setitem(SHARED, "csv", FileFormat(ending=".csv", load=lambda: write_csv))
    monkeypatch.chdir(tmp_path)
    (network := Gain()).gain.data += 3 * torch.eye(SHAPE[1])
    GainCheckpoint("only", network, {}).save(tmp_path / "gain.pt")
    np.save("frames.npy", frames := np.random.default_rng(0).random((3, *SHAPE), np.float32))
    np.savetxt("scan.csv", frames[0], delimiter=",")
    wanted = 3 * frames[0] / np.sqrt(np.mean(frames[0] ** 2))

    cli("export", "onnx", "gain.pt", "--output", "gain.onnx")
    cli("verify", "gain.pt", "gain.onnx")
    cli("run", "--engine", "gain.onnx", "--input", "scan.csv", "--format", "csv,png,dicom,nifti")
    np.testing.assert_allclose(np.loadtxt("out/scan_000000.csv", delimiter=","), wanted, rtol=1e-5)

    options = "--data", "frames.npy", "--precision", "fp16", "--output", "half.onnx", "--json"
    assert [layer["precision"] for layer in json.loads(cli("calibrate", "gain.onnx", *options).stdout)["layers"]] == [
        "fp16"
    ]
    doubles.install(monkeypatch)
    cli("export", "tensorrt", "half.onnx", "--output", "half.plan")

    engine = load("half.plan")
    run = Run(Roster(model_of(engine)), tmp_path / "served", {}, access=Access.open("127.0.0.1", 0))
    with engine, run.started(Shutdown()):
        scaled, line = (client := Client(run.access.url))(frames[0])
        assert line["status"] == "ok" and client.status()["weights"]["no_updates"]
        with build_opener(ProxyHandler({})).open(f"{run.access.url}/view") as answer:
            assert json.load(answer)["view"]["scale"]["name"] == "Scaled"
    assert 0 < abs(scaled - wanted).max() < 0.05


def test_a_third_back_end(cli, monkeypatch):
    monkeypatch.setitem(loading.BACKENDS, ".alias", open_alias)
    assert json.loads(cli("verify", "a2a", "a2a.alias", "--json").stdout)["passed"]
