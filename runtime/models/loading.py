"""Loading a model file into a back end and an engine."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from usct_edge.runtime.backends.base import Backend, BackendOptions, Opener
from usct_edge.runtime.bundled import NAMES, model_path
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.models.registry import manifest_type, model_type

if TYPE_CHECKING:
    from usct_edge.runtime.models.mux.limits import Limits

DEVICES = "auto", "cpu", "cuda"


def _open_plan(path: Path, options: BackendOptions) -> Backend:
    from usct_edge.runtime.backends.tensorrt import open_plan

    return open_plan(path, options)


def _open_onnx(path: Path, options: BackendOptions) -> Backend:
    from usct_edge.runtime.backends.onnx import open_onnx

    return open_onnx(path, options)


BACKENDS: dict[str, Opener] = {".plan": _open_plan, ".onnx": _open_onnx}  # by file extension


def load(
    model: str | PathLike[str],
    device: str = "auto",
    *,
    limits: "Limits | None" = None,
    colour_range_m_s: tuple[float, float] | None = None,
    dynamic_range_db: float | None = None,
    reference: float | str | None = None,
    depth_gain: bool | None = None,
    binding: str = "auto",
) -> Engine:
    """Open an .onnx file, a .plan file or a bundled model by name, run its self-test, and return its engine.

    `device` is auto, cpu or cuda. `limits` and `colour_range_m_s` are for MUX-USCT, and `dynamic_range_db`,
    `reference` and `depth_gain` are for A2A. `binding`, for plans, is auto, cuda-bindings or pycuda.
    """
    return engine_on(
        open_backend(model, device, binding),
        limits=limits,
        colour_range_m_s=colour_range_m_s,
        dynamic_range_db=dynamic_range_db,
        reference=reference,
        depth_gain=depth_gain,
    )


def engine_on(backend: Backend, **settings: Any) -> Engine:
    """Return the engine of the back end's model. Settings that are None keep their defaults."""
    engine_type = model_type(backend.manifest.kind).engine_type
    given = {name: value for name, value in settings.items() if value is not None}
    if unknown := given.keys() - engine_type.setting_names:
        backend.close()
        raise UsctError(f"{min(unknown)} is not a setting of this kind of model. Leave it out.")
    return engine_type(backend, **given)


def open_backend(
    model: str | PathLike[str], device: str = "auto", binding: str = "auto", others: Mapping[str, Opener] | None = None
) -> Backend:
    """Open a model file on the back end for its extension. `others` adds back ends for this call only."""
    if device not in DEVICES:
        raise UsctError(f"There is no device named {device!r}. Choose one of: {', '.join(DEVICES)}.")
    path = model_path(model, ".onnx")
    openers = {**BACKENDS, **(others or {})}
    if path.suffix.lower() not in openers:
        raise UsctError(
            f"{path} is not an engine. Pass a {' or '.join(openers)} file, or a bundled model's name "
            f"({', '.join(NAMES)}). A checkpoint becomes one with: usct-edge export onnx"
        )
    return openers[path.suffix.lower()](path, BackendOptions(device, binding, manifest_type))
