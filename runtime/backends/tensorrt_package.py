"""TensorRT and TensorRT-RTX, which are one API under two names."""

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
    return [package for package in PACKAGES if installs.is_installed(package)]


def builder_package(package: Package | None) -> tuple[Package, Any]:
    """The package to build plans with, by default the first that is installed."""
    package = package or next(iter(installed_packages()), "tensorrt")
    trt = import_package(package)
    if package == "tensorrt" and gpu.find_gpu() is None:
        raise UsctError(f"TensorRT builds a plan on the GPU that will run it, and none was found. {NO_GPU_REMEDY}.")
    started(trt, trt.Builder)
    return package, trt


def import_package(package: Package) -> Any:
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
    except TypeError as error:  # pybind11's word for a null pointer, which is what a driver that is too old gives
        raise UsctError(
            f"TensorRT {trt.__version__} cannot start: {logger(trt).take()}. {tensorrt_remedy(trt.__name__)}"
        ) from error


def logger(trt: Any) -> Any:
    """A logger whose `take()` gives the errors since the last call. TensorRT keeps the first logger for good."""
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
