"""Platform detection, and the install command that fixes a missing package on each platform."""

import re
import sys
from enum import Enum
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from usct_edge.runtime.core import gpu
from usct_edge.runtime.core.errors import install_command

TEGRA_RELEASE = Path("/etc/nv_tegra_release")
FIRST_JETPACK_7 = 38  # release of Jetson Linux


class Platform(Enum):
    """The supported GPU platforms. Each value is the pip extra that installs what a plan needs there."""

    CUDA_12 = "tensorrt-cu12"
    CUDA_13 = "tensorrt"
    JETPACK_6 = "jetpack6"
    JETPACK_7 = "jetpack7"

    @property
    def is_jetson(self) -> bool:
        """Whether the platform is an NVIDIA Jetson."""
        return self in (Platform.JETPACK_6, Platform.JETPACK_7)


def jetson_release() -> str | None:
    """Return the line in which a Jetson states its release of Jetson Linux, or None on any other machine."""
    return TEGRA_RELEASE.read_text().partition("\n")[0] if TEGRA_RELEASE.exists() else None


def this_platform() -> Platform:
    """Return this machine's platform. A machine with no driver counts as CUDA 13, as a new driver would be."""
    if release := re.search(r"R(\d+)", jetson_release() or ""):
        return Platform.JETPACK_7 if int(release[1]) >= FIRST_JETPACK_7 else Platform.JETPACK_6
    driver = gpu.driver_cuda_version()
    return Platform.CUDA_12 if driver is not None and driver[0] < 13 else Platform.CUDA_13


def is_installed(package: str) -> bool:
    """Return whether a package can be found, without importing it."""
    try:
        return find_spec(package) is not None
    except ModuleNotFoundError:  # Its parent package is missing too.
        return False


def installed_versions() -> dict[str, str]:
    """Return the version of every installed distribution, by its normalised name."""
    return {re.sub(r"[-_.]+", "-", each.name).lower(): each.version for each in metadata.distributions()}


def bindings_remedy() -> str:
    """Return the instruction for installing a CUDA binding on this machine."""
    return f"Run: {install_command(this_platform().value)}"


def tensorrt_remedy(package: str, error: Exception | None = None) -> str:
    """Return the instruction for getting a working TensorRT here. `error` is what its import raised."""
    platform = this_platform()
    if platform.is_jetson and "libnvdla_compiler" in str(error):
        return "Run: sudo apt install nvidia-l4t-dla-compiler (on the board itself, if this is a container)"
    if platform.is_jetson:
        return (
            "A Jetson uses JetPack's own TensorRT, and none from pip. Run: sudo apt install python3-libnvinfer, and "
            "make the environment with --system-site-packages"
        )
    if package == "tensorrt_rtx":
        needs_driver = " It needs a driver of 580 or later." if platform is Platform.CUDA_12 else ""
        return f"Run: {install_command('tensorrt-rtx')}{needs_driver}"
    other = "cu13" if platform is Platform.CUDA_12 else "cu12"
    # The two builds install the same module, so the wrong one must be uninstalled first.
    if wrong := sorted(name for name in installed_versions() if name.startswith(f"tensorrt-{other}")):
        return (
            f"This driver is for CUDA {12 if platform is Platform.CUDA_12 else 13}. "
            f"Run: pip uninstall tensorrt {' '.join(wrong)}, then {install_command(platform.value)}"
        )
    return f"Run: {install_command(platform.value)}"


def onnx_gpu_remedy() -> str:
    """Return the instruction for enabling ONNX Runtime's GPU support here, or for using a plan instead."""
    platform = this_platform()
    if platform.is_jetson:
        return "On a Jetson the GPU is reached through a plan. Build one with: usct-edge export tensorrt"
    # On Python 3.10, ONNX Runtime's last release is for CUDA 12. PyTorch's cuDNN would overwrite that build's cuDNN.
    if platform is Platform.CUDA_12 or sys.version_info < (3, 11):
        prefix = "In an environment without the train extra, run" if "torch" in installed_versions() else "Run"
        return f"{prefix}: {install_command('onnx-gpu-cu12')}"
    return f"Run: {install_command('onnx-gpu')}"
