"""From a model file to its engine."""

import inspect
from os import PathLike
from typing import Any

from usct_edge.runtime.a2a.engine import A2AEngine
from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.bundled import NAMES, model_path
from usct_edge.runtime.engine import Engine
from usct_edge.runtime.errors import UsctError
from usct_edge.runtime.manifest import A2AManifest, ModelManifest, MuxManifest
from usct_edge.runtime.mux.engine import MuxEngine
from usct_edge.runtime.mux.limits import Limits

DEVICES = "auto", "cpu", "cuda"
ENGINES: dict[type[ModelManifest], type[Engine]] = {MuxManifest: MuxEngine, A2AManifest: A2AEngine}


def load(
    model: str | PathLike[str],
    device: str = "auto",
    *,
    limits: Limits | None = None,
    dynamic_range_db: float | None = None,
    binding: str = "auto",
) -> Engine:
    """Open an .onnx file, a .plan file or a bundled model by name, and run its self-test.

    `device` is auto, cpu or cuda. `limits` are for MUX-USCT, and `dynamic_range_db` is for A2A. `binding`, for plans,
    is auto, cuda-bindings or pycuda.
    """
    return engine_on(open_backend(model, device, binding), limits=limits, dynamic_range_db=dynamic_range_db)


def engine_on(backend: Backend, **settings: Any) -> Engine:
    """Settings that are None are left at their defaults."""
    kind, settings = ENGINES[type(backend.manifest)], {k: value for k, value in settings.items() if value is not None}
    if foreign := settings.keys() - inspect.signature(kind).parameters.keys():
        backend.close()
        raise UsctError(f"{min(foreign)} is not a setting of this kind of model. Leave it out.")
    return kind(backend, **settings)


def open_backend(model: str | PathLike[str], device: str = "auto", binding: str = "auto") -> Backend:
    if device not in DEVICES:
        raise UsctError(f"There is no device named {device!r}. Choose one of: {', '.join(DEVICES)}.")
    path = model_path(model, ".onnx")
    if path.suffix.lower() == ".onnx":
        from usct_edge.runtime.backends.onnx import OnnxBackend

        return OnnxBackend(path, device)
    if path.suffix.lower() == ".plan":
        from usct_edge.runtime.backends.tensorrt import TensorRtBackend, read_plan

        if device == "cpu":
            raise UsctError(f"{path} is a TensorRT plan, which cannot run on the CPU. Run the ONNX file instead.")
        return TensorRtBackend(*read_plan(path), str(path), binding)
    raise UsctError(
        f"{path} is not an engine. Pass a .plan file, an .onnx file, or a bundled model's name ({', '.join(NAMES)}). "
        "A checkpoint becomes one with: usct-edge export onnx"
    )
