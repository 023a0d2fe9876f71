"""Whether two implementations of a model give the same outputs."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.errors import CheckError
from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.selftest import Outputs, mismatches, synthetic_frame

Model = Callable[[NDArray[np.float32]], Outputs]


def trial_frames(geometry: Geometry) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Frames that differ from the one traced in every value, so that none of it can have been baked in."""
    frame = synthetic_frame(geometry)
    yield "the self-test frame", frame
    noise = np.random.default_rng(0).standard_normal(frame.shape, np.float32) * frame.std()
    noisy = frame[:, ::-1, :, ::-1] + 0.01 * noise
    yield "a very weak, noisy frame", noisy * np.float32(1e-6)
    noisy[:, 0] += 10 * noise[:, 0]
    yield "a very strong frame with failed sources", noisy * np.float32(1e5)


def require_equivalence(reference: Model, candidate: Model, geometry: Geometry) -> float:
    """Returns the largest difference between the maps, in m/s."""
    worst = 0.0
    for name, frame in trial_frames(geometry):
        expected, got = reference(frame), candidate(frame)
        if found := mismatches(expected, got):
            raise CheckError(f"The exported model differs from its source on {name}: {found[0]}. Nothing was written.")
        worst = max(worst, float(abs(expected["sos"] - got["sos"]).max()))
    return worst
