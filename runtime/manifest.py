"""What a model file says of itself: inside an ONNX file's metadata, and in a JSON file beside a plan."""

import hashlib
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from usct_edge.runtime.errors import UsctError
from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.gpu import Gpu

FORMAT_VERSION = 1
METADATA_KEY = "usct_edge"
INPUT_NAME = "waveforms"


class Versioned(msgspec.Struct):
    format_version: int


class Manifest(Versioned):
    kind: Literal["mux"]
    preset: str
    geometry: Geometry
    precision: Literal["fp32"]
    provenance: dict[str, Any]
    self_test: dict[str, bytes]  # PyTorch's outputs for the test frame, as `selftest.record` stores them


class PlanManifest(Versioned):
    plan_sha256: str
    onnx_sha256: str
    tensorrt_package: Literal["tensorrt", "tensorrt_rtx"]
    tensorrt_version: str
    gpu: Gpu | None  # None where TensorRT-RTX built it with no GPU, for any that it supports
    model: Manifest


AnyManifest = TypeVar("AnyManifest", bound=Versioned)


def decode(text: str | bytes, kind: type[AnyManifest], path: Path) -> AnyManifest:
    version = msgspec.json.decode(text, type=Versioned).format_version
    if version > FORMAT_VERSION:
        raise UsctError(f"{path} was written by a later release (format {version}). Upgrade usct-edge.")
    return msgspec.json.decode(text, type=kind)


def plan_manifest_path(plan: Path) -> Path:
    return plan.with_name(plan.name + ".json")


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
