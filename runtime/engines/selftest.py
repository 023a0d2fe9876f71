"""The known-answer test that every engine passes before it serves, and the comparison of two engines' outputs."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.manifest import Budget, Manifest
from usct_edge.runtime.core.outputs import Measure, Output, Role, Tolerance

Outputs = Mapping[str, NDArray[np.float32]]
MAX_STORED = 8192  # the most values in one stored sample of an output
WORST_SHARE = 1e-3  # Under a budget, the worst error is the mean over this share of the values.
Q_SAMPLE = " (Q)"  # the suffix of the key under which a sample of an output's Q values is stored


class Finding(NamedTuple):
    """One measured difference, and its limit."""

    name: str
    value: float
    limit: float
    unit: str
    role: Role | None = None  # the role of the compared output; None for a finding on the whole result

    @property
    def holds(self) -> bool:
        """Whether the difference is within its limit."""
        return self.value <= self.limit

    @property
    def share(self) -> float:
        """The difference as a fraction of its limit. NaN counts as infinite."""
        if self.limit and np.isfinite(self.value):
            return self.value / self.limit
        return 0.0 if self.holds else np.inf

    def __str__(self) -> str:
        return f"{self.name} {self.value:.3g} {self.unit}, where {self.limit:g} is allowed"


def tolerance(output: Output, budget: Budget | None) -> Tolerance:
    """Return how far two engines may differ in an output. `budget` is None for FP32."""
    if budget is None:
        return output.single_precision
    return Tolerance(budget.mean, budget.worst) if output.role is Role.IMAGE else output.reduced_precision


def findings(
    expected: Outputs, got: Outputs, described: Mapping[str, Output], budget: Budget | None = None
) -> Iterator[Finding]:
    """Yield the mean and the worst difference in each expected output. `described` is the manifest's `outputs`."""
    for name, reference in expected.items():
        output = described[name]
        limits, unit = tolerance(output, budget), output.difference_unit
        if name not in got or got[name].shape != reference.shape:
            yield Finding(
                f"{name} is missing or has another shape, and is off by", np.inf, limits.mean, unit, output.role
            )
            continue
        with np.errstate(invalid="ignore", over="ignore"):
            error = abs(got[name] - reference).ravel()
            if output.measure is Measure.OF_FULL_SCALE:
                error = error / (abs(reference).max() or 1)
            elif output.measure is Measure.OF_ITSELF:
                error = error / abs(reference).ravel()
            worst = error.max() if budget is None else _tail_mean(error)
            yield Finding(f"{name} is off on average by", float(error.mean()), limits.mean, unit, output.role)
            yield Finding(f"{name} is off at worst by", float(worst), limits.worst, unit, output.role)


def record(outputs: Outputs) -> dict[str, bytes]:
    """Return a sample of each output as little-endian float32, to store as the known answer."""
    return {name: values.astype("<f4").tobytes() for name, values in _sampled(outputs).items()}


def against_record(manifest: Manifest, outputs: Outputs) -> list[Finding]:
    """Compare an engine's outputs for the test frame with the answer that the manifest stores."""
    expected = {name: np.frombuffer(values, "<f4") for name, values in manifest.self_test.items()}
    described = {name + sample: output for name, output in manifest.outputs.items() for sample in ("", Q_SAMPLE)}
    return list(findings(expected, _sampled(outputs), described, manifest.budget))


def _tail_mean(error: NDArray[Any]) -> Any:
    """Return the mean of the largest WORST_SHARE of the errors.

    The maximum is too strict: harmless rounding can move one pixel far, on a bone's edge or in a speckle null.
    """
    count = max(1, round(WORST_SHARE * error.size))
    return np.partition(error, -count)[-count:].mean()


def _sampled(outputs: Outputs) -> Outputs:
    """Return a strided sample of each output.

    An even stride over (I, Q) pairs hits only I, so Q is sampled separately.
    """
    samples = {}
    for name, values in outputs.items():
        stride = 1 + values.size // MAX_STORED
        samples[name] = values.ravel()[::stride]
        if stride % 2 == 0 and values.shape[-1] == 2:
            samples[name + Q_SAMPLE] = values.ravel()[1::stride]
    return samples
