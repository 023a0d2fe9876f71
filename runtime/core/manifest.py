"""The manifest that describes a model file. It is in an ONNX file's metadata, or in a JSON file beside a plan."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.gpu import Gpu
from usct_edge.runtime.core.outputs import Output, Role

FORMAT_VERSION = 1
METADATA_KEY = "usct_edge"
Precision = Literal["fp32", "fp16", "int8"]


class Versioned(msgspec.Struct):
    """The base of stored records that have a format version."""

    format_version: int


class Budget(msgspec.Struct, frozen=True):
    """The error that reduced precision may add to any frame's image, in m/s or dB."""

    mean: float
    worst: float  # the limit on the mean error of the worst 0.1% of pixels
    phase_rad: float | None = None


class Tensor(msgspec.Struct, frozen=True):
    """A float32 array in a form that can be stored as JSON."""

    shape: tuple[int, ...]
    data: bytes  # little-endian float32

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Tensor":
        """Build a tensor from an array, converted to float32."""
        return cls(values.shape, values.astype("<f4").tobytes())

    @property
    def values(self) -> NDArray[np.float32]:
        """The data as a read-only array."""
        return np.frombuffer(self.data, "<f4").reshape(self.shape)


class Manifest(Versioned, tag_field="kind", kw_only=True):
    """The fields that every model has. A model's own manifest adds to them, and gives its `kind` as the tag."""

    input_name: ClassVar[str]
    outputs: ClassVar[Mapping[str, Output]]  # every output that a graph of this kind may have, by name
    preset: str
    precision: Precision
    provenance: dict[str, Any]
    self_test: dict[str, bytes]  # PyTorch's outputs for the test frame, as `selftest.record` stores them
    budget: Budget | None = None  # None for FP32
    adaptable: dict[str, Tensor] = {}  # the weights that an update replaces, by their names in the graph
    base_sha256: str | None = None  # the hash of all other weights; an update must have been fitted with the same
    tuning: dict[str, float] = {}  # the constants, apart from the weights, that are built into the graph
    stage_cut: str | None = None  # the tensor at which `Stages` splits the graph, so that an update loads quickly

    @property
    def kind(self) -> str:
        """The model's name, such as mux."""
        return str(self.__struct_config__.tag)

    @property
    def frame_spec(self) -> object:
        """A value that describes the accepted frames. It is equal for two files that accept the same frames."""
        return self.input_name

    @property
    def image_name(self) -> str:
        """The name of the output that users look at."""
        return next(name for name, output in self.outputs.items() if output.role is Role.IMAGE)


M = TypeVar("M", bound=Manifest)
Stored = TypeVar("Stored", bound=Versioned)


class PlanManifest(Versioned, Generic[M]):
    """The JSON file beside a TensorRT plan: how the plan was built, and the model's own manifest."""

    plan_sha256: str
    onnx_sha256: str
    tensorrt_package: Literal["tensorrt", "tensorrt_rtx"]
    tensorrt_version: str
    gpu: Gpu | None  # None if TensorRT-RTX built the plan without a GPU, for any GPU that it supports
    model: M
    largest_input: tuple[int, ...] | None = None  # the largest input shape, if frames may differ in shape


ManifestType = Callable[[str], type[Manifest]]  # returns the manifest class for a `kind`


class _Kind(msgspec.Struct):
    kind: str


class _PlanKind(Versioned):
    model: _Kind


def decode(text: str | bytes, kind: type[Stored], path: Path) -> Stored:
    """Decode the JSON of a file that has a format version. Raises UsctError if a later release wrote it."""
    _require_known_version(text, path)
    return msgspec.json.decode(text, type=kind)


def decode_manifest(text: str, manifest_type: ManifestType, path: Path) -> Manifest:
    """Decode the manifest of the ONNX file at `path`, as the class of its own model."""
    _require_known_version(text, path)
    return msgspec.json.decode(text, type=manifest_type(msgspec.json.decode(text, type=_Kind).kind))


def decode_plan_manifest(text: bytes, manifest_type: ManifestType, path: Path) -> PlanManifest[Any]:
    """Decode the JSON file that lies beside a plan."""
    model_type = manifest_type(decode(text, _PlanKind, path).model.kind)
    return msgspec.json.decode(text, type=PlanManifest[model_type])  # type: ignore[valid-type]


def _require_known_version(text: str | bytes, path: Path) -> None:
    if (version := msgspec.json.decode(text, type=Versioned).format_version) > FORMAT_VERSION:
        raise UsctError(f"{path} was written by a later release (format {version}). Upgrade usct-edge.")


def plan_manifest_path(plan: Path) -> Path:
    """Return the path of the JSON manifest beside a plan."""
    return plan.with_name(plan.name + ".json")


def sha256(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()
