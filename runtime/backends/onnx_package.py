"""A safe import of ONNX Runtime, which can abort the process on some Arm boards."""

import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from usct_edge.runtime.core.errors import UsctError

OFFLINE_CORES = Path("/sys/devices/system/cpu/offline")
# This starts a minimal session. Its bytes are not a model, so it fails just after the threads are created.
TRIAL_SCRIPT = "import onnxruntime\ntry: onnxruntime.InferenceSession(b'-')\nexcept Exception: pass"


@cache
def import_onnxruntime() -> Any:
    """Import and return ONNX Runtime. Raises UsctError if it cannot be imported, or would abort on this board."""
    if platform.machine() == "aarch64" and OFFLINE_CORES.exists() and (cores := OFFLINE_CORES.read_text().strip()):
        _require_no_abort(cores)
    try:
        import onnxruntime
    except ImportError as error:
        raise UsctError(f"ONNX Runtime cannot be imported ({error}). Install usct-edge again.") from error
    # The variable alone has no effect if the program imported ONNX Runtime before this package.
    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def _require_no_abort(cores: str) -> None:
    """Try ONNX Runtime in a subprocess.

    From 1.21 it can abort on Arm if cores are offline (onnxruntime issue 24221).
    """
    if subprocess.run([sys.executable, "-c", TRIAL_SCRIPT], capture_output=True).returncode < 0:
        raise UsctError(
            f"ONNX Runtime aborts on this board while cores {cores} are offline. Choose a power mode that has every "
            "core on (sudo nvpmodel -m MODE), or run: pip install 'onnxruntime<1.21'. Serving a plan needs neither."
        )
