"""A model, a back end and a format, each from this one file and one registration, through the commands."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from usct_edge.export.criteria import Criteria
from usct_edge.runtime import arrays, formats, loading, models
from usct_edge.runtime.backends.onnx import OnnxBackend
from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.engine import Engine
from usct_edge.runtime.image import Image, Scale
from usct_edge.runtime.manifest import Budget, Manifest
from usct_edge.runtime.mux.frames import Stack
from usct_edge.training.checkpoint import Checkpoint

SHAPE = 20, 30


class GainManifest(Manifest, tag="gain", kw_only=True):
    input_name = "samples"


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.zeros(()))

    def forward(self, samples):
        return {"scaled": samples * self.gain}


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


class GainEngine(Engine):
    sample_axes = "row, column"

    @staticmethod
    def test_frame(manifest):
        return np.ones(SHAPE, np.float32)

    def open_frames(self, path, key=None, axes=None):
        with arrays.open_arrays(path) as found:
            return nullcontext(Stack(path, found[""], [SHAPE]))

    def prepared(self, frame):
        return np.asarray(frame)

    def is_stack(self, shape, dtype):
        return len(shape) == 3

    def __call__(self, frame):
        return Scaled(self.outputs(self.prepared(frame))["scaled"])


class GainCriteria(Criteria):
    image, unit, budget = "scaled", "", Budget(1, 1)

    def damaged(self, frame, rng):
        return frame * rng.integers(2, size=SHAPE).astype(np.float32)

    def _synthetic(self, rng):
        return rng.random((3, *SHAPE), np.float32)


def read_csv(path):
    return nullcontext({"": np.loadtxt(path, delimiter=",")})


def write_csv(stream, job):
    np.savetxt(stream, job.image.values, delimiter=",")


def open_alias(path, device, binding):
    return OnnxBackend(model_path(path.stem, ".onnx"), device)


def test_a_third_model_goes_from_checkpoint_to_results_in_formats_of_its_users_own(cli, tmp_path, monkeypatch):
    parts = (f"{__name__}:Gain{part}" for part in ("Manifest", "Engine", "Checkpoint", "Criteria"))
    monkeypatch.setitem(models.MODELS, "gain", models.Model(*parts))
    monkeypatch.setitem(arrays.OPENERS, ".csv", read_csv)
    monkeypatch.setitem(formats.SHARED, "csv", formats.Format(".csv", f"{__name__}:write_csv"))
    monkeypatch.chdir(tmp_path)
    (network := Gain()).gain.data += 3
    GainCheckpoint("only", network, {}).save(tmp_path / "gain.pt")
    np.savetxt("scan.csv", frame := np.random.default_rng(0).random(SHAPE), delimiter=",")
    cli("export", "onnx", "gain.pt", "--output", "gain.onnx")
    cli("verify", "gain.pt", "gain.onnx")
    cli("run", "--engine", "gain.onnx", "--input", "scan.csv", "--format", "csv,png,dicom,nifti")
    np.testing.assert_allclose(np.loadtxt("out/scan_000000.csv", delimiter=","), 3 * frame, rtol=1e-6)


def test_a_third_back_end(cli, monkeypatch):
    monkeypatch.setitem(loading.BACKENDS, ".alias", f"{__name__}:open_alias")
    assert json.loads(cli("verify", "a2a", "a2a.alias", "--json").stdout)["passed"]
