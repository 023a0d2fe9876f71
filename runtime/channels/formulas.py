"""The formulas that the CPU kernel and the ONNX graph share. Each takes SIMD vectors, graph tensors or arrays."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

TAPER = 0.25  # the outer share of each half of the receive aperture, over which its weight falls to 0


@register_jitable
def receive_weight(across: Any, down: Any, normal_x: Any, normal_z: Any, opening: Any, margin: Any) -> Any:
    """Return an element's weight, from 0 to 1, for pixels that lie at (`across`, `down`) from it.

    The aperture's half-width is `margin` at the array, and grows by `opening` with each unit of depth.
    """
    half_width = np.maximum((across * normal_x + down * normal_z) * opening + margin, 1e-3)
    share = abs(across * normal_z - down * normal_x) / half_width
    return np.minimum(np.maximum((1 - share) * (1 / TAPER), 0), 1)


@register_jitable
def distance(across: Any, down: Any) -> Any:
    """Return the length of the vectors (`across`, `down`)."""
    return np.sqrt(across * across + down * down)


@register_jitable
def phasor(periods: Any) -> tuple[Any, Any]:
    """Return the cosine and the sine of 2 pi x `periods`, to within 2e-5."""
    turn = periods - np.rint(periods)
    square = turn * turn
    # These polynomials give the half angle's cosine and sine, which stay within a quarter turn.
    cosine = 0.9999933 + square * (-4.933938 + square * (4.041284 + square * -1.222127))
    sine = turn * (3.141582 + square * (-5.167143 + square * (2.541899 + square * -0.5546362)))
    return cosine * cosine - sine * sine, 2 * cosine * sine
