"""Importing ONNX Runtime, which on some boards would end the process."""

import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from usct_edge.runtime.core.errors import UsctError

OFFLINE_CORES = Path("/sys/devices/system/cpu/offline")
# The smallest session there can be: its bytes are not a model, so it is refused once the threads exist.
PROBE = "import onnxruntime\ntry: onnxruntime.InferenceSession(b'-')\nexcept Exception: pass"


@cache
def import_onnxruntime() -> Any:
    if platform.machine() == "aarch64" and OFFLINE_CORES.exists() and (cores := OFFLINE_CORES.read_text().strip()):
        _require_survival(cores)
    try:
        import onnxruntime
    except ImportError as error:
        raise UsctError(f"ONNX Runtime cannot be imported ({error}). Install usct-edge again.") from error
    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":  # too late, if the program imported ONNX Runtime before this package
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def _require_survival(cores: str) -> None:
    """Try it in another process: from 1.21 it can abort on Arm if cores are offline (onnxruntime issue 24221)."""
    if subprocess.run([sys.executable, "-c", PROBE], capture_output=True).returncode < 0:
        raise UsctError(
            f"ONNX Runtime aborts on this board while cores {cores} are offline. Choose a power mode that has every "
            "core on (sudo nvpmodel -m MODE), or run: pip install 'onnxruntime<1.21'. Serving a plan needs neither."
        )
