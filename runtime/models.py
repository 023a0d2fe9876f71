"""The models that the package knows. Nothing else lists them."""

from functools import reduce
from operator import or_
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Model(NamedTuple):
    """Its parts, each as module:name. They are imported on demand, so a cart never meets those that need PyTorch."""

    manifest: str  # a `Manifest`, whose tag is the model's name
    engine: str  # an `Engine`
    checkpoint: str  # a `Checkpoint`
    criteria: str  # a `Criteria`, for export, calibrate and verify
    scorer: str | None = None  # what `eval` calls
    trainers: tuple[str, ...] = ()  # subcommands of `train`


MODELS = {
    "mux": Model(
        "usct_edge.runtime.mux.manifest:MuxManifest",
        "usct_edge.runtime.mux.engine:MuxEngine",
        "usct_edge.training.mux.checkpoint:MuxCheckpoint",
        "usct_edge.export.mux:MuxCriteria",
        "usct_edge.training.mux.scoring:score",
        ("usct_edge.training.commands.train_mux:mux",),
    ),
    "a2a": Model(
        "usct_edge.runtime.a2a.manifest:A2AManifest",
        "usct_edge.runtime.a2a.engine:A2AEngine",
        "usct_edge.training.a2a.checkpoint:A2ACheckpoint",
        "usct_edge.export.a2a:A2ACriteria",
        "usct_edge.training.a2a.evaluation:score",
        ("usct_edge.training.commands.train_a2a:a2a", "usct_edge.training.commands.train_a2a:a2a_start"),
    ),
}


def part(kind: str, name: str) -> Any:
    return resolve_name(getattr(MODELS[kind], name))


def any_manifest() -> Any:
    """The union of the models' manifests, to decode with."""
    return reduce(or_, (part(kind, "manifest") for kind in MODELS))
