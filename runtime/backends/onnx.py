"""ONNX Runtime, on the CPU or with CUDA."""

import copy
import logging
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.backends.base import NO_GPU_REMEDY, Backend, BackendOptions
from usct_edge.runtime.backends.convert import fill
from usct_edge.runtime.backends.installs import onnx_gpu_remedy
from usct_edge.runtime.backends.session import CUDA_PROVIDER, cuda_fault, onnxruntime, open_session, widen
from usct_edge.runtime.core import gpu
from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.core.manifest import METADATA_KEY, Manifest, ManifestType, decode_manifest, sha256


def _uses_gpu(device: str) -> bool:
    """Return whether `device` resolves to the GPU.

    `auto` falls back to the CPU, with a warning if a GPU is unusable.
    """
    if device == "cpu":
        return False
    if gpu.find_gpu() is None:
        if device == "cuda":
            raise UsctError(f"CUDA was asked for, but no NVIDIA GPU was found. {NO_GPU_REMEDY}, or pass --device cpu.")
        return False
    if (fault := cuda_fault()) is None:
        return True
    message = f"ONNX Runtime cannot use the GPU: {fault.rstrip('.')}. {onnx_gpu_remedy()}"
    if device == "cuda":
        raise UsctError(message)
    logging.getLogger(__name__).warning("Running on the CPU. %s", message)
    return False


def open_onnx(path: Path, options: BackendOptions) -> "OnnxBackend":
    """Open an ONNX file on the device that `options` names."""
    return OnnxBackend(path, options.device, options.manifest_type)


class OnnxBackend(Backend):
    """A back end that runs an ONNX model in ONNX Runtime."""

    def __init__(self, path: Path, device: str, manifest_type: ManifestType, model: bytes | None = None) -> None:
        """Load the file at `path`, or `model` if it is given.

        `model` is the content of a file that is not yet written. Any FP16 in it must already be `graphs.rounded`.
        """
        self.on_gpu = _uses_gpu(device)
        with reading(path, "an ONNX model", "Export it again with: usct-edge export onnx"):
            content = model or path.read_bytes()
            session = open_session(content, self.on_gpu)
            metadata = session.get_modelmeta().custom_metadata_map
            if METADATA_KEY not in metadata:
                raise UsctError(f"{path} has no usct-edge manifest. Make the file with: usct-edge export onnx")
            self.manifest = decode_manifest(metadata[METADATA_KEY], manifest_type, path)
        if self.on_gpu and session.get_providers()[0] != CUDA_PROVIDER:
            raise UsctError(f"ONNX Runtime could not put {path} on the GPU. Free its memory, or pass --device cpu.")
        self.name = f"ONNX Runtime {onnxruntime.__version__} on {gpu.find_gpu() if self.on_gpu else 'the CPU'}"
        self.digest = sha256(content)
        if self.manifest.precision != "fp32" and not self.on_gpu and model is None:
            from usct_edge.runtime.backends import graphs

            session = open_session(content := graphs.rounded(graphs.parsed(content)).SerializeToString())
        self.compute = session.run
        self.graph = content if self.manifest.adaptable else b""
        self.stages: Any = None
        # Back ends from `updated` share this lock, because two concurrent runs take far longer than two in sequence.
        self.lock = threading.Lock()
        self.outputs = [output.name for output in session.get_outputs()]
        self.input_shape = tuple(size if isinstance(size, int) else -1 for size in session.get_inputs()[0].shape)
        self.buffer = np.empty(0, np.float32)

    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        if not (frame.dtype == np.float32 and frame.flags.c_contiguous and frame.flags.aligned):
            if self.buffer.size != frame.size:
                self.buffer = np.empty(frame.size, np.float32)
            (widen if frame.dtype == np.float16 else fill)(self.buffer, frame)
            frame = self.buffer.reshape(frame.shape)
        with self.lock:
            results = self.compute(self.outputs, {self.manifest.input_name: frame.reshape(self.shape_for(frame))})
        return dict(zip(self.outputs, results, strict=True))

    def updated(self, manifest: Manifest) -> "OnnxBackend":
        from usct_edge.runtime.backends.stages import Stages

        self.stages = self.stages or Stages(self.graph, manifest, self.on_gpu)
        other = copy.copy(self)
        other.manifest = manifest
        other.buffer = np.empty(0, np.float32)
        other.compute = self.stages.with_weights({name: tensor.values for name, tensor in manifest.adaptable.items()})
        return other

    def close(self) -> None:
        del self.compute, self.stages, self.buffer
