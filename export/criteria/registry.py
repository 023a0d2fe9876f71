"""The registry of export criteria. Each model's criteria are imported only when they are needed."""

from collections.abc import Callable

from usct_edge.export.criteria.base import Criteria
from usct_edge.runtime.core.manifest import Manifest


def _mux() -> type[Criteria]:
    from usct_edge.export.criteria.mux import MuxCriteria

    return MuxCriteria


def _a2a() -> type[Criteria]:
    from usct_edge.export.criteria.a2a.iq import A2ACriteria

    return A2ACriteria


def _a2a_channels() -> type[Criteria]:
    from usct_edge.export.criteria.a2a.channels import ChannelsCriteria

    return ChannelsCriteria


# The keys are the `kind` in a manifest.
CRITERIA: dict[str, Callable[[], type[Criteria]]] = {"mux": _mux, "a2a": _a2a, "a2a-channels": _a2a_channels}


def criteria_of(manifest: Manifest) -> Criteria:
    """Return the criteria for the model that a manifest describes."""
    return CRITERIA[manifest.kind]()(manifest)
