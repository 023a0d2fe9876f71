"""From a model file to its engine."""

import inspect
from os import PathLike
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.bundled import NAMES, model_path
from usct_edge.runtime.engine import Engine
from usct_edge.runtime.errors import UsctError
from usct_edge.runtime.models import part

if TYPE_CHECKING:
    from usct_edge.runtime.mux.limits import Limits

DEVICES = "auto", "cpu", "cuda"
# By a file's ending: a function of (path, device, binding), as module:name.
BACKENDS = {
    ".plan": "usct_edge.runtime.backends.tensorrt:open_plan",
    ".onnx": "usct_edge.runtime.backends.onnx:open_onnx",
}
REFERENCE = {".pt": "usct_edge.training.reference:open_checkpoint"}  # to compare and score with, and never to serve


def load(
    model: str | PathLike[str],
    device: str = "auto",
    *,
    limits: "Limits | None" = None,
    colour_range_m_s: tuple[float, float] | None = None,
    dynamic_range_db: float | None = None,
    reference: float | str | None = None,
    binding: str = "auto",
) -> Engine:
    """Open an .onnx file, a .plan file or a bundled model by name, and run its self-test.

    `device` is auto, cpu or cuda. `limits` and `colour_range_m_s` are for MUX-USCT, and `dynamic_range_db` and
    `reference` are for A2A. `binding`, for plans, is auto, cuda-bindings or pycuda.
    """
    settings = {
        "limits": limits,
        "colour_range_m_s": colour_range_m_s,
        "dynamic_range_db": dynamic_range_db,
        "reference": reference,
    }
    return engine_on(open_backend(model, device, binding), **settings)


def engine_on(backend: Backend, **settings: Any) -> Engine:
    """Settings that are None are left at their defaults."""
    kind, settings = (
        part(backend.manifest.kind, "engine"),
        {k: value for k, value in settings.items() if value is not None},
    )
    if foreign := settings.keys() - inspect.signature(kind).parameters.keys():
        backend.close()
        raise UsctError(f"{min(foreign)} is not a setting of this kind of model. Leave it out.")
    return kind(backend, **settings)


def open_backend(
    model: str | PathLike[str], device: str = "auto", binding: str = "auto", or_checkpoint: bool = False
) -> Backend:
    if device not in DEVICES:
        raise UsctError(f"There is no device named {device!r}. Choose one of: {', '.join(DEVICES)}.")
    path, openers = model_path(model, ".onnx"), (BACKENDS | REFERENCE) if or_checkpoint else BACKENDS
    if path.suffix.lower() not in openers:
        raise UsctError(
            f"{path} is not an engine. Pass a {' or '.join(openers)} file, or a bundled model's name "
            f"({', '.join(NAMES)}). A checkpoint becomes one with: usct-edge export onnx"
        )
    return resolve_name(openers[path.suffix.lower()])(path, device, binding)
