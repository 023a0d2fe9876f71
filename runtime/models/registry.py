"""The models that the runtime knows. Each is imported only when a file of its kind is opened."""

from collections.abc import Callable
from typing import Any

from usct_edge.runtime.channels.options import NO_OPTIONS, ChannelOptions
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.manifest import Manifest
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.models.base import Model


def _mux() -> type[Model[Any]]:
    from usct_edge.runtime.models.mux.model import MuxModel

    return MuxModel


def _a2a() -> type[Model[Any]]:
    from usct_edge.runtime.models.a2a.model import A2AModel

    return A2AModel


def _a2a_channels() -> type[Model[Any]]:
    from usct_edge.runtime.models.a2a.from_channels import ChannelsModel

    return ChannelsModel


# The keys are the `kind` in a manifest.
MODELS: dict[str, Callable[[], type[Model[Any]]]] = {"mux": _mux, "a2a": _a2a, "a2a-channels": _a2a_channels}


def model_type(kind: str) -> type[Model[Any]]:
    """Return the class of the model that a manifest's `kind` names."""
    if kind not in MODELS:
        raise UsctError(f"This release knows no model of the kind {kind[:40]!r}. Upgrade usct-edge.")
    return MODELS[kind]()


def manifest_type(kind: str) -> type[Manifest]:
    """Return the class with which a manifest of this `kind` is decoded."""
    return model_type(kind).manifest_type


def model_of(engine: Engine, channel_options: ChannelOptions = NO_OPTIONS) -> Model[Any]:
    """Return the `Model` that wraps an engine."""
    return model_type(engine.manifest.kind)(engine, channel_options)
