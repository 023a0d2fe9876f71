"""ONNX Runtime sessions, set up for one frame at a time."""

import os
from functools import cache
from typing import Any

import onnxruntime

CUDA_PROVIDER = "CUDAExecutionProvider"
MOST_THREADS = 8  # A frame's operators are too small to gain from more.

if os.environ["ORT_DISABLE_TELEMETRY"] == "1":  # too late, if the program imported ONNX Runtime before this package
    onnxruntime.disable_telemetry_events()


def threads() -> int:
    """Left alone, ONNX Runtime counts the host's cores, however few of them this process may use."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MOST_THREADS)


def open_session(model: bytes, cuda: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures are raised, and need no second telling.
    options.intra_op_num_threads = threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Cores are free between frames.
    # A thread that spins for longer keeps its core from the one that it waits for, whenever other work takes the other.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "100")
    options.add_session_config_entry("session.dynamic_block_base", "4")  # A delayed thread gets less of the work.
    options.add_session_config_entry("session.x64quantprecision", "1")  # The faster INT8 kernel saturates without VNNI.
    # Sessions share their memory, so that one with new weights starts on warm pages, and adds nothing to the peak.
    _share_memory()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_mem_pattern = False  # Its one block for each shape of frame would add a quarter, for no speed.
    providers: list[Any] = ["CPUExecutionProvider"]
    if cuda:
        if hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # finds CUDA and cuDNN that pip installed
        # TF32's ten bits would bury the echoes under the direct wave's rounding.
        providers.insert(0, (CUDA_PROVIDER, {"use_tf32": 0}))
    session = onnxruntime.InferenceSession(model, options, providers)
    session.disable_fallback()
    return session


@cache
def _share_memory() -> None:
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))
