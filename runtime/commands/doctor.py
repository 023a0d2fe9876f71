import platform
import sys
from collections.abc import Callable
from importlib import import_module, metadata

import click

from usct_edge.runtime.cli import TRAINING_PACKAGES
from usct_edge.runtime.commands import options
from usct_edge.runtime.errors import UsctError, install_command


def _self_tests(device: str) -> str:
    from usct_edge.runtime.bundled import NAMES
    from usct_edge.runtime.loading import load

    for name in NAMES:
        (engine := load(name, device)).close()
    return f"{engine.backend.name} passed the bundled models' self-tests"


def _on_cpu() -> str:
    if {"onnxruntime", "onnxruntime-gpu"} <= {package.name for package in metadata.distributions()}:
        raise UsctError(
            "onnxruntime and onnxruntime-gpu have overwritten each other. "
            "Run pip uninstall onnxruntime onnxruntime-gpu, then install usct-edge again."
        )
    return _self_tests("cpu")


def _require_gpu() -> str:
    from usct_edge.runtime.backends.base import NO_GPU_REMEDY
    from usct_edge.runtime.gpu import find_gpu

    if (found := find_gpu()) is None:
        raise UsctError(f"No NVIDIA GPU was found. {NO_GPU_REMEDY}.")
    return str(found)


def _on_gpu() -> str:
    _require_gpu()
    return _self_tests("cuda")


def _build_plans() -> str:
    from usct_edge.runtime.backends.tensorrt_package import builder_package

    package, trt = builder_package(None)
    return f"{package} {trt.__version__}"


def _run_plans() -> str:
    from usct_edge.runtime.backends import cuda

    found, version = _require_gpu(), _build_plans()
    cuda.open_cuda().close()
    return f"{version} on {found}, through {cuda.installed_bindings()[0]}"


def _train() -> str:
    from usct_edge.runtime.backends.cuda import is_installed

    if missing := [package for package in TRAINING_PACKAGES if not is_installed(package)]:
        raise UsctError(f"Not installed: {', '.join(missing)}. Run: {install_command('train')}")
    torch = import_module("torch")
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'}"


CHECKS: dict[str, Callable[[], str]] = {
    "run ONNX on the CPU": _on_cpu,
    "run ONNX on a GPU": _on_gpu,
    "build TensorRT plans": _build_plans,
    "run TensorRT plans": _run_plans,
    "simulate, train, export": _train,
}


@click.command()
@options.as_json
def command(as_json: bool) -> None:
    """Say what this machine can run, and how to mend what it cannot. Exits with 1 if it can run no model."""
    findings = {}
    for name, check in CHECKS.items():
        try:
            findings[name] = True, check()
        except UsctError as error:
            findings[name] = False, str(error)
        except (ImportError, OSError) as error:
            findings[name] = False, f"{error}. Install that package again."
    machine = f"usct-edge {metadata.version('usct-edge')}, Python {platform.python_version()}, {platform.platform()}"
    options.report(
        as_json,
        {"machine": machine, "checks": {name: {"ok": ok, "detail": detail} for name, (ok, detail) in findings.items()}},
        "\n".join(
            [machine, *(f"{'yes' if ok else 'no':4}{name}: {detail}" for name, (ok, detail) in findings.items())]
        ),
    )
    sys.exit(0 if any(ok for name, (ok, _) in findings.items() if name.startswith("run")) else 1)
