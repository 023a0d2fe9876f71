"""A frame of any real type into a single-precision buffer."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.backends.session import open_session

# An ONNX model of one Cast node, from float16 x to float32 y. It uses the processor's own instruction, and is
# over ten times as fast as NumPy on echoes, most of which are subnormal in half precision.
WIDEN = bytes.fromhex(
    "08083a440a170a01781201792204436173742a090a02746f1801a001021205776964656e5a100a017812"
    "0b0a09080a12050a0312016e62100a0179120b0a09080112050a0312016e42040a001012"
)


def fill(buffer: NDArray[np.float32], frame: NDArray[Any]) -> None:
    if frame.dtype == np.float16:
        binding = _widener().io_binding()
        binding.bind_cpu_input("x", frame.ravel())
        binding.bind_output("y", "cpu", 0, np.float32, [buffer.size], buffer.ctypes.data)
        _widener().run_with_iobinding(binding)
        return
    # A value past single precision becomes infinite, which the engine sees in the outputs and rescales.
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        np.copyto(buffer.reshape(frame.shape), frame, casting="unsafe")


@cache
def _widener() -> Any:
    return open_session(WIDEN)
