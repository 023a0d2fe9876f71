"""Checks of what this machine can run, with a remedy for each check that fails."""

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

RUN_PLANS = "run TensorRT plans"
BUILD_PLANS = "build TensorRT plans"
REPORTED_PACKAGES = "usct-edge", "numpy", "onnx", "tensorrt", "cuda-", "pycuda", "nvidia-", "torch"  # by prefix


class Verdict(NamedTuple):
    """The result of one check. `detail` says what was found, or what is wrong and how to fix it."""

    ok: bool
    detail: str


def _self_tests(device: str) -> str:
    for name in NAMES:
        engine = load(name, device)
        engine.close()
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
    device = _require_gpu()
    version = _build_plans()
    cuda = bindings.open_cuda(binding)
    cuda.close()
    binding_name = bindings.installed_bindings()[0] if binding == "auto" else binding
    return f"{version} on {device}, through {binding_name}, with {'mapped' if cuda.is_integrated else 'copied'} frames"


def _train() -> str:
    if missing := [package for package in TRAINING_PACKAGES if not installs.is_installed(package)]:
        raise UsctError(f"Not installed: {', '.join(missing)}. Run: {install_command('train')}")
    torch = import_module("torch")
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'}"


def examine(binding: str = "auto") -> dict[str, Verdict]:
    """Try each capability, such as running ONNX on a GPU, and return the verdicts by the capability's name."""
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
    """Return the versions and hardware details that a bug report needs. They include no host name or user name."""
    versions = installs.installed_versions()
    device = gpu.find_gpu()
    driver = gpu.driver_cuda_version()
    return {
        "machine": f"usct-edge {versions['usct-edge']}, Python {platform.python_version()}, {platform.platform()}",
        "gpu": device and str(device),
        "driver_cuda": driver and f"{driver[0]}.{driver[1]}",
        "jetson_linux": installs.jetson_release(),
        "packages": {name: version for name, version in sorted(versions.items()) if name.startswith(REPORTED_PACKAGES)},
    }
