"""The interface between an engine and a back end."""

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
    """A loaded model graph that can run frames."""

    name: str  # what runs the model, and where
    manifest: Manifest
    digest: str  # SHA-256 of the model file
    input_shape: tuple[int, ...] = (-1,)  # as the graph declares it, with -1 where frames may differ

    @abstractmethod
    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        """Run a frame of any real dtype, and return the outputs by name. The caller owns the returned arrays."""

    @abstractmethod
    def close(self) -> None:
        """Free the back end's resources."""

    def updated(self, manifest: Manifest) -> "Backend":
        """Return a new back end with this manifest's adaptable weights. This one is unchanged, and may keep running."""
        raise NotImplementedError

    def shape_for(self, frame: NDArray[Any]) -> tuple[int, ...]:
        """Return the graph's input shape for a frame: the declared shape, or the frame's own if an axis is dynamic."""
        return frame.shape if -1 in self.input_shape else self.input_shape


Opener = Callable[[Path, BackendOptions], Backend]
