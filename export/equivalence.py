"""The equivalence check that an exported model must pass before it is written."""

from collections.abc import Callable
from typing import NamedTuple

from usct_edge.export.criteria.base import Frame
from usct_edge.export.criteria.registry import criteria_of
from usct_edge.runtime.core.errors import CheckError
from usct_edge.runtime.core.manifest import Manifest
from usct_edge.runtime.engines.selftest import Outputs

Model = Callable[[Frame], Outputs]


class Difference(NamedTuple):
    """The largest absolute difference between two models' images, and its unit."""

    largest: float
    unit: str

    def __str__(self) -> str:
        return f"{self.largest:.2g} {self.unit}"


def require_equivalence(reference: Model, candidate: Model, manifest: Manifest) -> Difference:
    """Compare two models on the built-in frames, and return the largest difference between their images.

    Raise CheckError if any finding exceeds its limit.
    """
    criteria = criteria_of(manifest)
    worst = 0.0
    for name, frame in criteria.trials():
        expected, got = reference(frame), candidate(frame)
        for finding in criteria.findings(expected, got, manifest.budget):
            if not finding.holds:
                raise CheckError(
                    f"The exported model differs from its source on a {name} frame: {finding}. Nothing was written."
                )
        worst = max(worst, float(abs(expected[criteria.image] - got[criteria.image]).max()))
    return Difference(worst, criteria.unit)
