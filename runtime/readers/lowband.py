"""The .lowband file: one frame of waveforms, kept as a few coefficients for each block of samples.

It is an .npz archive of `coefficients` (channel, block, rank, receiver), an orthonormal `basis` (rank, sample in a
block), and the number of `samples` in a trace, which the last block may overrun.
"""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.readers.array_like import Array

SUFFIX = ".lowband"


class LowBandArray:
    """A file's waveforms, (channel, time, receiver), reconstructed from the coefficients when they are indexed."""

    dtype = np.dtype(np.float32)

    def __init__(self, coefficients: Array, basis: Array, samples: int) -> None:
        self.coefficients = coefficients
        self.basis = basis
        self.shape = coefficients.shape[0], samples, coefficients.shape[3]

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        blocks = self.basis[...].T @ self.coefficients[...].astype(np.float32)
        return blocks.reshape(self.shape[0], -1, self.shape[2])[:, : self.shape[1]][index]


def write(stream: IO[bytes], coefficients: NDArray[np.float16], basis: NDArray[np.float32], samples: int) -> None:
    """Write a .lowband file. The module's docstring gives the shapes of the arrays."""
    np.savez(stream, coefficients=coefficients, basis=basis, samples=samples)
