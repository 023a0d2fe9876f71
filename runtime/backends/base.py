"""What an engine asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.manifest import Manifest, ManifestType

NO_GPU_REMEDY = "Check that nvidia-smi lists one and CUDA_VISIBLE_DEVICES does not hide it"


class BackendOptions(NamedTuple):
    """What a back end needs, apart from the path, to open a model file."""

    device: str  # auto, cpu or cuda
    binding: str  # auto, cuda-bindings or pycuda
    manifest_type: ManifestType


class Backend(ABC):
    name: str  # what runs the model, and where
    manifest: Manifest
    digest: str  # SHA-256 of the model file
    input_shape: tuple[int, ...] = (-1,)  # as the graph declares it, with -1 where frames may differ

    @abstractmethod
    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        """From a frame of any real type to outputs that are the caller's to keep."""

    @abstractmethod
    def close(self) -> None: ...

    def updated(self, manifest: Manifest) -> "Backend":
        """Another, with this manifest's adaptable weights. This one is left as it is, and may be running meanwhile."""
        raise NotImplementedError

    def shape_for(self, frame: NDArray[Any]) -> tuple[int, ...]:
        return frame.shape if -1 in self.input_shape else self.input_shape


Opener = Callable[[Path, BackendOptions], Backend]
