"""Import and start-up of TensorRT and TensorRT-RTX, which are one API under two names."""

from importlib import import_module
from typing import Any, Literal

from usct_edge.runtime.backends import installs
from usct_edge.runtime.backends.base import NO_GPU_REMEDY
from usct_edge.runtime.backends.installs import tensorrt_remedy
from usct_edge.runtime.core import gpu
from usct_edge.runtime.core.errors import UsctError

Package = Literal["tensorrt", "tensorrt_rtx"]
PACKAGES: tuple[Package, ...] = "tensorrt", "tensorrt_rtx"
OLDEST = 10, 3

_loggers: dict[Any, Any] = {}


def installed_packages() -> list[Package]:
    """Return the installed TensorRT packages, the preferred one first."""
    return [package for package in PACKAGES if installs.is_installed(package)]


def builder_package(package: Package | None) -> tuple[Package, Any]:
    """Return the name and module of the package that builds plans, by default the first that is installed.

    Raises UsctError if its builder cannot start on this machine.
    """
    package = package or next(iter(installed_packages()), "tensorrt")
    trt = import_package(package)
    if package == "tensorrt" and gpu.find_gpu() is None:
        raise UsctError(f"TensorRT builds a plan on the GPU that will run it, and none was found. {NO_GPU_REMEDY}.")
    started(trt, trt.Builder)
    return package, trt


def import_package(package: Package) -> Any:
    """Import and return a TensorRT package. Raises UsctError if the import fails or the version is too old."""
    try:
        trt = import_module(package)
    except (ImportError, OSError) as error:
        raise UsctError(f"{package} cannot be imported ({error}). {tensorrt_remedy(package, error)}") from error
    if package == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
        raise UsctError(f"TensorRT {trt.__version__} is too old. Install {OLDEST[0]}.{OLDEST[1]} or later.")
    return trt


def started(trt: Any, kind: Any) -> Any:
    """Return a new `trt.Builder` or `trt.Runtime`."""
    try:
        return kind(logger(trt))
    except TypeError as error:  # pybind11 raises this for a null pointer, which a driver that is too old causes.
        raise UsctError(
            f"TensorRT {trt.__version__} cannot start: {logger(trt).take()}. {tensorrt_remedy(trt.__name__)}"
        ) from error


def logger(trt: Any) -> Any:
    """Return the package's one logger, whose `take()` returns the errors since its last call.

    TensorRT keeps the first logger that it is given, so the logger is cached.
    """
    if trt not in _loggers:

        class Collector(trt.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)
                self.errors: list[str] = []

            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                    self.errors = [*self.errors[:2], message]

            def take(self) -> str:
                errors, self.errors = self.errors, []
                return "; ".join(errors) or "no reason given"

        _loggers[trt] = Collector()
    return _loggers[trt]
