"""What this machine can run, and the remedy for what it cannot."""

import platform
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from usct_edge.runtime.backends import bindings, installs
from usct_edge.runtime.backends.base import NO_GPU_REMEDY
from usct_edge.runtime.backends.tensorrt_package import builder_package
from usct_edge.runtime.bundled import NAMES
from usct_edge.runtime.cli import TRAINING_PACKAGES
from usct_edge.runtime.core import gpu
from usct_edge.runtime.core.errors import UsctError, install_command
from usct_edge.runtime.models.loading import load

RUN_PLANS, BUILD_PLANS = "run TensorRT plans", "build TensorRT plans"
REPORTED_PACKAGES = "usct-edge", "numpy", "onnx", "tensorrt", "cuda-", "pycuda", "nvidia-", "torch"  # by prefix


class Verdict(NamedTuple):
    ok: bool
    detail: str


def _self_tests(device: str) -> str:
    for name in NAMES:
        (engine := load(name, device)).close()
    return f"{engine.backend.name} passed the bundled models' self-tests"


def _on_cpu() -> str:
    if {"onnxruntime", "onnxruntime-gpu"} <= installs.installed_versions().keys():
        raise UsctError(
            "onnxruntime and onnxruntime-gpu have overwritten each other. "
            "Run pip uninstall onnxruntime onnxruntime-gpu, then install usct-edge again."
        )
    return _self_tests("cpu")


def _require_gpu() -> str:
    if (found := gpu.find_gpu()) is None:
        raise UsctError(f"No NVIDIA GPU was found. {NO_GPU_REMEDY}.")
    return str(found)


def _on_gpu() -> str:
    _require_gpu()
    return _self_tests("cuda")


def _build_plans() -> str:
    package, trt = builder_package(None)
    return f"{package} {trt.__version__}"


def _run_plans(binding: str) -> str:
    found, version = _require_gpu(), _build_plans()
    (opened := bindings.open_cuda(binding)).close()
    through = bindings.installed_bindings()[0] if binding == "auto" else binding
    return f"{version} on {found}, through {through}, with {'mapped' if opened.is_integrated else 'copied'} frames"


def _train() -> str:
    if missing := [package for package in TRAINING_PACKAGES if not installs.is_installed(package)]:
        raise UsctError(f"Not installed: {', '.join(missing)}. Run: {install_command('train')}")
    torch = import_module("torch")
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'}"


def examine(binding: str = "auto") -> dict[str, Verdict]:
    """Try each job for real, and return the verdicts by the job's name."""
    checks: dict[str, Callable[[], str]] = {
        "run ONNX on the CPU": _on_cpu,
        "run ONNX on a GPU": _on_gpu,
        BUILD_PLANS: _build_plans,
        RUN_PLANS: lambda: _run_plans(binding),
        "simulate, train, export onnx": _train,
    }
    verdicts = {}
    for name, check in checks.items():
        try:
            verdicts[name] = Verdict(True, check())
        except UsctError as error:
            verdicts[name] = Verdict(False, str(error))
        except (ImportError, OSError) as error:
            verdicts[name] = Verdict(False, f"{error}. Install that package again.")
    return verdicts


def machine() -> dict[str, Any]:
    """Return what a bug report needs to know of this machine. It holds no name of a host or a user."""
    versions, found, driver = installs.installed_versions(), gpu.find_gpu(), gpu.driver_cuda_version()
    return {
        "machine": f"usct-edge {versions['usct-edge']}, Python {platform.python_version()}, {platform.platform()}",
        "gpu": found and str(found),
        "driver_cuda": driver and f"{driver[0]}.{driver[1]}",
        "jetson_linux": installs.jetson_release(),
        "packages": {name: version for name, version in sorted(versions.items()) if name.startswith(REPORTED_PACKAGES)},
    }
