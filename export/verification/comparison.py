"""Comparing the outputs of two forms of a model (checkpoint, ONNX file or plan), frame by frame."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from usct_edge.export.checkpoints import OR_CHECKPOINT
from usct_edge.export.criteria.base import Criteria, Frame
from usct_edge.export.criteria.registry import criteria_of
from usct_edge.export.tensorrt.graph_check import PlanGraph
from usct_edge.export.verification.divergence import Divergence, first_divergence
from usct_edge.runtime.backends import graphs
from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.manifest import Manifest
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.engines.selftest import Finding
from usct_edge.runtime.models.loading import engine_on, open_backend


class Case(NamedTuple):
    """The findings for one frame, self-test or graph check."""

    name: str
    findings: list[Finding]

    @property
    def faults(self) -> list[Finding]:
        """The findings that exceed their limits."""
        return [finding for finding in self.findings if not finding.holds]


class Mismatch(NamedTuple):
    """The first frame on which the two models differ, with the reference's image and the candidate's."""

    name: str
    frame: Frame
    images: tuple[Frame, Frame]


class Side:
    """One of the two models. It is opened even if it fails its self-test, so that the failure can be examined."""

    def __init__(self, path: Path, opened: Backend, other: Manifest) -> None:
        """Take over the back end of the file at `path`, and make it take the frames of the `other` model."""
        self.path = path
        backend = criteria_of(other).comparable(opened)
        self.manifest: Manifest = backend.manifest
        backend.manifest = msgspec.structs.replace(self.manifest, self_test={})
        self.engine: Engine = engine_on(backend)
        is_graph = path.suffix.lower() == ".onnx" and backend is opened
        self.graph = PlanGraph(graphs.parsed(self.path.read_bytes()), self.manifest) if is_graph else None

    def graph_check(self) -> list[Finding]:
        """Return a finding for each rule of TensorRT 10.3 that the graph breaks, even after its repairs."""
        return [
            Finding(f"{each}; it is broken", 1, 0, "time") for each in (self.graph.violations if self.graph else ())
        ]

    def self_test(self) -> list[Finding]:
        """Run the self-test frame, and return the differences from the answer stored in the manifest."""
        outputs = self.engine.outputs(self.engine.test_frame(self.manifest))
        return selftest.against_record(self.manifest, outputs)

    def as_json(self) -> dict[str, Any]:
        """Return the file's name, SHA-256, back end, precision and graph repairs, for the JSON report."""
        backend = self.engine.backend
        return {
            "file": self.path.name,
            "sha256": backend.digest,
            "backend": backend.name,
            "precision": self.manifest.precision,
            "tensorrt_graph": self.graph and {"repaired": self.graph.repairs_by_rule},
        }


def sides(reference: str, candidate: str, device: str, binding: str) -> tuple[Side, Side]:
    """Open the two models, each of which is a file or a bundled model's name."""
    paths = [model_path(model, ".onnx") for model in (reference, candidate)]
    # A checkpoint runs on the CPU, as a GPU's convolutions round to TF32.
    devices = {".pt": "cpu", ".plan": "auto"}
    first, second = (open_backend(p, devices.get(p.suffix.lower(), device), binding, OR_CHECKPOINT) for p in paths)
    return Side(paths[0], first, second.manifest), Side(paths[1], second, first.manifest)


@dataclass
class Verification:
    """The result of comparing two models."""

    reference: Side
    candidate: Side
    criteria: Criteria
    cases: list[Case] = field(default_factory=list)
    mismatch: Mismatch | None = None
    divergence: Divergence | None = None

    @property
    def passed(self) -> bool:
        """Whether every finding of every case is within its limit."""
        return not any(case.faults for case in self.cases)


def verify(reference: Side, candidate: Side, frames: Iterable[tuple[str, Any]] | None) -> Verification:
    """Compare two models on the user's (name, frame) pairs, or on the built-in frames if `frames` is None.

    The model with the larger error budget sets the tolerances.
    """
    if reference.manifest.frame_spec != candidate.manifest.frame_spec:
        raise UsctError(f"{reference.path} and {candidate.path} take different frames, so they are not one model.")
    coarser = max(
        reference.manifest, candidate.manifest, key=lambda manifest: manifest.budget.mean if manifest.budget else 0
    )
    verification = Verification(reference, candidate, criteria_of(reference.manifest))
    for role, side in (("reference", reference), ("candidate", candidate)):
        if side.manifest.self_test:
            verification.cases.append(Case(f"{role}'s self-test", side.self_test()))
        if side.graph is not None:
            verification.cases.append(Case(f"{role}'s graph", side.graph_check()))
    for name, frame, expected in _reference_outputs(reference.engine, verification.criteria, frames):
        got = candidate.engine.outputs(frame)
        verification.cases.append(Case(name, verification.criteria.findings(expected, got, coarser.budget)))
        if verification.cases[-1].faults and verification.mismatch is None:
            verification.mismatch = Mismatch(
                name, frame, (expected[verification.criteria.image], got[verification.criteria.image])
            )
    if verification.mismatch and reference.graph and candidate.graph:
        verification.divergence = first_divergence(
            reference.path, candidate.path, verification.mismatch.frame, coarser.precision
        )
    return verification


def _reference_outputs(
    engine: Engine, criteria: Criteria, frames: Iterable[tuple[str, Any]] | None
) -> Iterator[tuple[str, Frame, selftest.Outputs]]:
    if frames is None:
        yield from ((name, frame, engine.outputs(frame)) for name, frame in criteria.trials())
    for name, frame in frames or ():
        try:
            yield name, *engine.within_range(engine.prepared(frame))[:2]
        except FrameError as error:
            raise UsctError(f"Nothing can be compared on {name}. {error}") from error
