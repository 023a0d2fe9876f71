"""The runtime for an ultrasound cart: frame input, engines, probe health and results. It never imports PyTorch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from usct_edge.runtime.channels.beamforming import Channels
    from usct_edge.runtime.channels.facts import Facts
    from usct_edge.runtime.channels.files import open_channels
    from usct_edge.runtime.channels.imaging import beamform
    from usct_edge.runtime.channels.options import ChannelOptions
    from usct_edge.runtime.core.errors import FrameError, UsctError
    from usct_edge.runtime.core.grid import Grid
    from usct_edge.runtime.engines.engine import Engine
    from usct_edge.runtime.engines.result import Result
    from usct_edge.runtime.models.a2a.frames import open_iq
    from usct_edge.runtime.models.loading import load
    from usct_edge.runtime.models.mux.health import Health
    from usct_edge.runtime.models.mux.limits import Limits
    from usct_edge.runtime.service.client import Client

# Official ONNX Runtime builds send telemetry over the network unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "ChannelOptions",
    "Channels",
    "Client",
    "Engine",
    "Facts",
    "FrameError",
    "Grid",
    "Health",
    "Limits",
    "Result",
    "UsctError",
    "beamform",
    "load",
    "open_channels",
    "open_iq",
]
_MODULES = {
    "ChannelOptions": "channels.options",
    "Channels": "channels.beamforming",
    "Client": "service.client",
    "Engine": "engines.engine",
    "Facts": "channels.facts",
    "FrameError": "core.errors",
    "Grid": "core.grid",
    "Health": "models.mux.health",
    "Limits": "models.mux.limits",
    "Result": "engines.result",
    "UsctError": "core.errors",
    "beamform": "channels.imaging",
    "load": "models.loading",
    "open_channels": "channels.files",
    "open_iq": "models.a2a.frames",
}


def __getattr__(name: str) -> Any:
    """Import each public name when it is first used, so that `usct-edge --help` loads neither NumPy nor a back end."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
