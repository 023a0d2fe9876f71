"""The check that an export passes before it is written."""

from collections.abc import Callable
from typing import NamedTuple

from usct_edge.export.criteria.base import Frame
from usct_edge.export.criteria.registry import criteria_of
from usct_edge.runtime.core.errors import CheckError
from usct_edge.runtime.core.manifest import Manifest
from usct_edge.runtime.engines.selftest import Outputs

Model = Callable[[Frame], Outputs]


class Difference(NamedTuple):
    largest: float
    unit: str

    def __str__(self) -> str:
        return f"{self.largest:.2g} {self.unit}"


def require_equivalence(reference: Model, candidate: Model, manifest: Manifest) -> Difference:
    """Returns the largest difference between the images."""
    criteria, worst = criteria_of(manifest), 0.0
    for name, frame in criteria.trials():
        expected, got = reference(frame), candidate(frame)
        for finding in criteria.findings(expected, got, manifest.budget):
            if not finding.holds:
                raise CheckError(
                    f"The exported model differs from its source on a {name} frame: {finding}. Nothing was written."
                )
        worst = max(worst, float(abs(expected[criteria.image] - got[criteria.image]).max()))
    return Difference(worst, criteria.unit)
