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
    """Say whether a choice of device comes to the GPU. `auto` takes the CPU, with a warning, if the GPU is unusable."""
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
    return OnnxBackend(path, options.device, options.manifest_type)


class OnnxBackend(Backend):
    def __init__(self, path: Path, device: str, manifest_type: ManifestType, model: bytes | None = None) -> None:
        """`model` is the content of a file that has not been written, with any FP16 already `rounded`."""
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
        self.compute, self.graph = session.run, content if self.manifest.adaptable else b""
        self.stages: Any = None
        # Shared with those that are `updated` from it. Two runs at once take far longer than one after the other.
        self.turn = threading.Lock()
        self.outputs = [output.name for output in session.get_outputs()]
        self.input_shape = tuple(size if isinstance(size, int) else -1 for size in session.get_inputs()[0].shape)
        self.buffer = np.empty(0, np.float32)

    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        if not (frame.dtype == np.float32 and frame.flags.c_contiguous and frame.flags.aligned):
            if self.buffer.size != frame.size:
                self.buffer = np.empty(frame.size, np.float32)
            (widen if frame.dtype == np.float16 else fill)(self.buffer, frame)
            frame = self.buffer.reshape(frame.shape)
        with self.turn:
            results = self.compute(self.outputs, {self.manifest.input_name: frame.reshape(self.shape_for(frame))})
        return dict(zip(self.outputs, results, strict=True))

    def updated(self, manifest: Manifest) -> "OnnxBackend":
        from usct_edge.runtime.backends.stages import Stages

        self.stages = self.stages or Stages(self.graph, manifest, self.on_gpu)
        other = copy.copy(self)
        other.manifest, other.buffer = manifest, np.empty(0, np.float32)
        other.compute = self.stages.with_weights({name: tensor.values for name, tensor in manifest.adaptable.items()})
        return other

    def close(self) -> None:
        del self.compute, self.stages, self.buffer
