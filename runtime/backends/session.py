"""ONNX Runtime sessions, set up for one frame at a time."""

import io
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.backends.onnx_package import import_onnxruntime
from usct_edge.runtime.core.threads import threads

onnxruntime = import_onnxruntime()

CUDA_PROVIDER = "CUDAExecutionProvider"
# An ONNX model of one Cast node, from FP16 x to FP32 y. The cast uses the CPU's conversion instruction.
WIDEN = bytes.fromhex(
    "08083a440a170a01781201792204436173742a090a02746f1801a001021205776964656e5a100a017812"
    "0b0a09080a12050a0312016e62100a0179120b0a09080112050a0312016e42040a001012"
)
# cuDNN and cuBLAS are loaded only when a convolution and a matrix product first run.
CUDA_TRIAL = """<ir_version: 8, opset_import: ["": 18]>
trial (float[1, 1, 4, 4] x) => (float[1, 1, 1, 1] y) { z = Conv(x, x) y = MatMul(z, z) }"""


def open_session(model: bytes, cuda: bool = False) -> Any:
    """Return an inference session for a serialised ONNX model, on the CPU or with CUDA."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures raise exceptions, so they need not be logged too.
    options.intra_op_num_threads = threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Cores are free between frames.
    # Under load, a thread that spins for longer takes the core from the thread that it is waiting for.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "100")
    options.add_session_config_entry("session.x64quantprecision", "1")  # The faster INT8 kernel saturates without VNNI.
    # Sessions share one arena, so that a session with new weights starts on warm pages and adds no peak memory.
    _share_memory()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_mem_pattern = False  # Its block for each frame shape would use 25% more memory, and be no faster.
    providers: list[Any] = ["CPUExecutionProvider"]
    if cuda:
        # With TF32's 10-bit mantissa, the rounding error of the direct wave would hide the echoes.
        providers.insert(0, (CUDA_PROVIDER, {"use_tf32": 0}))
    session = onnxruntime.InferenceSession(model, options, providers)
    session.disable_fallback()
    return session


@cache
def cuda_fault() -> str | None:
    """Return why ONNX Runtime cannot use the GPU, or None if a trial model runs on it."""
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return "this build of it has no CUDA provider"
    from onnx.parser import parse_model

    with redirect_stdout(io.StringIO()):  # ONNX Runtime prints each library that it fails to load.
        if hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # finds CUDA and cuDNN that pip installed
        try:
            session = open_session(parse_model(CUDA_TRIAL).SerializeToString(), cuda=True)
            # ONNX Runtime falls back to the CPU without raising.
            if session.get_providers()[0] != CUDA_PROVIDER:
                return "its CUDA libraries are missing, or need a newer driver"
            session.run(None, {"x": np.ones((1, 1, 4, 4), np.float32)})
        except Exception as error:  # ONNX Runtime's errors share no other base class.
            return str(error).strip().partition("\n")[0]
    return None


def widen(buffer: NDArray[np.float32], frame: NDArray[np.float16]) -> None:
    """Convert an FP16 frame into a contiguous FP32 buffer of the same size."""
    binding = _cast_session().io_binding()
    binding.bind_cpu_input("x", frame.ravel())
    binding.bind_output("y", "cpu", 0, np.float32, [buffer.size], buffer.ctypes.data)
    _cast_session().run_with_iobinding(binding)


@cache
def _cast_session() -> Any:
    return open_session(WIDEN)


@cache
def _share_memory() -> None:
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))
