"""The known-answer test that every engine passes before it serves, and the tolerances that define agreement."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.manifest import Budget
from usct_edge.runtime.mux import uncertainty

Outputs = Mapping[str, NDArray[np.float32]]
MOST_STORED = 8192  # values of each output
WORST_SHARE = 1e-3  # of the values, whose mean is the worst error under a budget
FULL_SCALE, OF_ITSELF = "of full scale", "of itself"


class Finding(NamedTuple):
    name: str
    value: float
    limit: float
    unit: str

    @property
    def holds(self) -> bool:
        return self.value <= self.limit

    @property
    def share(self) -> float:
        """Of the limit. NaN uses more than any number."""
        return self.value / self.limit if self.limit and np.isfinite(self.value) else 0.0 if self.holds else np.inf

    def __str__(self) -> str:
        return f"{self.name} {self.value:.3g} {self.unit}, where {self.limit:g} is allowed"


def tolerance(name: str, budget: Budget | None) -> tuple[float, float, str]:
    """The mean and worst difference allowed, and their unit. Single precision has no `budget`."""
    if name == uncertainty.OUTPUT:  # It spans three orders of magnitude.
        return *((1e-3, 0.05) if budget is None else (0.03, 0.5)), OF_ITSELF
    unit = "m/s" if name == "sos" else "dB" if name.endswith("_db") else FULL_SCALE
    if budget is None:
        return *{"m/s": (0.05, 5.0), "dB": (0.02, 0.2), FULL_SCALE: (1e-3, 1e-2)}[unit], unit
    if name in ("sos", "bmode_db"):
        return budget.mean, budget.worst, unit
    return *{"dB": (0.1, 1.0), FULL_SCALE: (0.02, 0.2)}[unit], unit


def findings(expected: Outputs, got: Outputs, budget: Budget | None = None) -> Iterator[Finding]:
    for name, reference in expected.items():
        mean, worst, unit = tolerance(name, budget)
        if name not in got or got[name].shape != reference.shape:
            yield Finding(f"{name} is missing or has another shape, and is off by", np.inf, mean, unit)
            continue
        with np.errstate(invalid="ignore", over="ignore"):
            error = abs(got[name] - reference).ravel()
            if unit == FULL_SCALE:
                error = error / (abs(reference).max() or 1)
            elif unit == OF_ITSELF:
                error = error / reference.ravel()
            yield Finding(f"{name} is off on average by", float(error.mean()), mean, unit)
            yield Finding(
                f"{name} is off at worst by", float(error.max() if budget is None else _tail(error)), worst, unit
            )


def _tail(error: NDArray[Any]) -> Any:
    """One pixel on a bone's edge, or in a null of the speckle, can move far on a rounding that harms nothing."""
    count = max(1, round(WORST_SHARE * error.size))
    return np.partition(error, -count)[-count:].mean()


def mismatches(expected: Outputs, got: Outputs, budget: Budget | None = None) -> list[str]:
    return [str(finding) for finding in findings(expected, got, budget) if not finding.holds]


def record(outputs: Outputs) -> dict[str, bytes]:
    return {name: values.astype("<f4").tobytes() for name, values in _thinned(outputs).items()}


def against_record(recorded: Mapping[str, bytes], outputs: Outputs, budget: Budget | None) -> list[Finding]:
    return list(
        findings({name: np.frombuffer(values, "<f4") for name, values in recorded.items()}, _thinned(outputs), budget)
    )


def _thinned(outputs: Outputs) -> Outputs:
    """Return a sample of each output. An even stride over (I, Q) pairs meets only I, so Q gets a sample of its own."""
    samples = {}
    for name, values in outputs.items():
        stride = 1 + values.size // MOST_STORED
        samples[name] = values.ravel()[::stride]
        if stride % 2 == 0 and values.shape[-1] == 2:
            samples[f"{name} (Q)"] = values.ravel()[1::stride]
    return samples
