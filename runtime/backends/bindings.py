"""The choice between the Python CUDA bindings that can run a TensorRT plan."""

from collections.abc import Callable
from typing import NamedTuple

from usct_edge.runtime.backends import installs
from usct_edge.runtime.backends.cuda import Cuda
from usct_edge.runtime.core.errors import UsctError, install_command


class Choice(NamedTuple):
    """One CUDA binding: its package, and a function that imports the package and opens CUDA."""

    package: str
    open: Callable[[], Cuda]


def _cuda_bindings() -> Cuda:
    from usct_edge.runtime.backends.cuda_bindings import Binding

    return Binding()


def _pycuda() -> Cuda:
    from usct_edge.runtime.backends.cuda_pycuda import Binding

    return Binding()


BINDINGS = {"cuda-bindings": Choice("cuda.bindings", _cuda_bindings), "pycuda": Choice("pycuda", _pycuda)}


def installed_bindings() -> list[str]:
    """Return the names of the BINDINGS that are installed, the preferred one first."""
    return [name for name, choice in BINDINGS.items() if installs.is_installed(choice.package)]


def open_cuda(binding: str = "auto") -> Cuda:
    """Open CUDA through the named binding. `auto` takes the first that is installed."""
    if binding not in ("auto", *BINDINGS):
        raise UsctError(f"There is no CUDA binding named {binding!r}. Choose auto, {' or '.join(BINDINGS)}.")
    usable = [name for name in installed_bindings() if binding in ("auto", name)]
    if not usable:
        remedy = f"Run: {install_command('pycuda')}" if binding == "pycuda" else installs.bindings_remedy()
        wanted = " or ".join(BINDINGS) if binding == "auto" else binding
        raise UsctError(f"A plan needs {wanted}, which is not installed. {remedy}")
    return BINDINGS[usable[0]].open()
