"""The known-answer test that every engine passes before it serves, and the tolerances that define agreement."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Outputs = Mapping[str, NDArray[np.float32]]
MOST_STORED = 8192  # values of each output


class Tolerance(NamedTuple):
    mean: float
    worst: float
    unit: str


def tolerance(name: str) -> Tolerance:
    """For single precision. Other outputs, such as attention, are judged against their largest value."""
    if name == "sos":
        return Tolerance(0.05, 5.0, "m/s")
    if name.endswith("_db"):
        return Tolerance(0.02, 0.2, "dB")
    return Tolerance(1e-3, 1e-2, "of full scale")


def mismatches(expected: Outputs, got: Outputs) -> list[str]:
    found = []
    for name, reference in expected.items():
        if name not in got or got[name].shape != reference.shape:
            found.append(f"{name} is missing or has another shape")
            continue
        allowed = tolerance(name)
        error = abs(got[name] - reference)
        if allowed.unit == "of full scale":
            error = error / abs(reference).max()
        if not (error.mean() <= allowed.mean and error.max() <= allowed.worst):
            found.append(
                f"{name} is off by {error.mean():.3g} {allowed.unit} on average and {error.max():.3g} at worst "
                f"(allowed: {allowed.mean:g} and {allowed.worst:g})"
            )
    return found


def record(outputs: Outputs) -> dict[str, bytes]:
    return {name: values.astype("<f4").tobytes() for name, values in _thinned(outputs).items()}


def failures(recorded: Mapping[str, bytes], outputs: Outputs) -> list[str]:
    return mismatches({name: np.frombuffer(values, "<f4") for name, values in recorded.items()}, _thinned(outputs))


def _thinned(outputs: Outputs) -> Outputs:
    return {name: values.ravel()[:: 1 + values.size // MOST_STORED] for name, values in outputs.items()}
