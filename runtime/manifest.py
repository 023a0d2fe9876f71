"""What a model file says of itself: inside an ONNX file's metadata, and in a JSON file beside a plan."""

import hashlib
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.errors import UsctError
from usct_edge.runtime.gpu import Gpu

FORMAT_VERSION = 1
METADATA_KEY = "usct_edge"
Precision = Literal["fp32", "fp16", "int8"]


class Versioned(msgspec.Struct):
    format_version: int


class Budget(msgspec.Struct, frozen=True):
    """How far a reduced precision may move any frame's image, in m/s or dB."""

    mean: float
    worst: float  # the mean of the worst thousandth of its pixels
    phase_rad: float | None = None


class Tensor(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    data: bytes  # little-endian float32

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Tensor":
        return cls(values.shape, values.astype("<f4").tobytes())

    @property
    def values(self) -> NDArray[np.float32]:
        return np.frombuffer(self.data, "<f4").reshape(self.shape)


class Manifest(Versioned, tag_field="kind", kw_only=True):
    input_name: ClassVar[str]
    preset: str
    precision: Precision
    provenance: dict[str, Any]
    self_test: dict[str, bytes]  # PyTorch's outputs for the test frame, as `selftest.record` stores them
    budget: Budget | None = None  # None in single precision
    adaptable: dict[str, Tensor] = {}  # the weights that an update replaces, by their names in the graph
    base_sha256: str | None = None  # of all the other weights, which an update must have been fitted with

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


M = TypeVar("M", bound=Manifest)


class PlanManifest(Versioned, Generic[M]):
    plan_sha256: str
    onnx_sha256: str
    tensorrt_package: Literal["tensorrt", "tensorrt_rtx"]
    tensorrt_version: str
    gpu: Gpu | None  # None where TensorRT-RTX built it with no GPU, for any that it supports
    model: M
    largest_input: tuple[int, ...] | None = None  # where frames may differ in shape


def decode(text: str | bytes, kind: Any, path: Path) -> Any:
    version = msgspec.json.decode(text, type=Versioned).format_version
    if version > FORMAT_VERSION:
        raise UsctError(f"{path} was written by a later release (format {version}). Upgrade usct-edge.")
    return msgspec.json.decode(text, type=kind)


def plan_manifest_path(plan: Path) -> Path:
    return plan.with_name(plan.name + ".json")


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
