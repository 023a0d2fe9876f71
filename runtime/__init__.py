"""What a cart needs: frames in, engines, probe health and results out. It never imports PyTorch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from usct_edge.runtime.a2a.frames import open_iq
    from usct_edge.runtime.engine import Engine, Result
    from usct_edge.runtime.errors import FrameError, UsctError
    from usct_edge.runtime.loading import load
    from usct_edge.runtime.mux.health import Health
    from usct_edge.runtime.mux.limits import Limits
    from usct_edge.runtime.service.client import Client

# ONNX Runtime's own builds report to their maker over the network, unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["Client", "Engine", "FrameError", "Health", "Limits", "Result", "UsctError", "load", "open_iq"]
_MODULES = "service.client", "engine", "errors", "mux.health", "mux.limits", "engine", "errors", "loading", "a2a.frames"


def __getattr__(name: str) -> Any:
    # On demand, so that `usct-edge --help` loads neither NumPy nor a back end.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[__all__.index(name)]}"), name)
