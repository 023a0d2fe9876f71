"""The tests of `doctor --prove`: each bundled model in each precision, as a TensorRT plan where one can run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, get_args

import msgspec

from usct_edge.calibration.cases import Cases
from usct_edge.calibration.search import Search
from usct_edge.export.criteria.registry import criteria_of
from usct_edge.export.equivalence import require_equivalence
from usct_edge.export.tensorrt.build import export_plan
from usct_edge.export.tensorrt.graph_check import PlanGraph
from usct_edge.runtime.backends import graphs
from usct_edge.runtime.bundled import NAMES, SCANS, model_path
from usct_edge.runtime.core import timing
from usct_edge.runtime.core.errors import CheckError, UsctError
from usct_edge.runtime.core.manifest import Manifest, Precision, Tensor
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.engines.selftest import Finding
from usct_edge.runtime.models.loading import engine_on, load
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.readers.selection import Selection

TIMED_FRAMES = 12
WEIGHT_SCALE = 0.8  # Scaling the bundled weights by this changes the image far beyond any tolerance.


class Step(NamedTuple):
    """The result of one test of one model in one precision."""

    model: str
    precision: Precision
    name: str
    ok: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok' if self.ok else 'FAILED':7}{self.model} {self.precision}, {self.name}: {self.detail}"


@dataclass(frozen=True)
class PlanSupport:
    """Whether this machine can build and run TensorRT plans, and which CUDA binding to use."""

    builds_plans: bool
    runs_plans: bool  # If this is False, ONNX Runtime runs the models instead.
    binding: str


def prove(support: PlanSupport) -> Iterator[Step]:
    """Yield each step when it finishes. If a model cannot be built or loaded, skip its remaining steps."""
    for name in NAMES:
        with load(name, "cpu") as reference:
            for precision in get_args(Precision):
                with TemporaryDirectory() as folder, ExitStack() as opened:
                    yield from _Trial(name, precision, reference, support, Path(folder), opened).steps()


def reduced_model(name: str, precision: Precision) -> bytes:
    """Return a bundled model as an ONNX file in FP16 or INT8, calibrated on its bundled scan to the default budget."""
    with load(name, "cpu") as engine:
        criteria = criteria_of(engine.manifest)
        search = Search(model_path(name, ".onnx"), engine, criteria, precision, criteria.budget)
        search.measure(
            cases := Cases(engine, criteria, Selection.of(SCANS[name], model_of(engine).open_frames), held_out=False)
        )
        return search.model(search.choose(cases, fp16_around=True)).SerializeToString()


@dataclass
class _Trial:
    """The tests of one model in one precision. `reference` is the same model in FP32, on the CPU."""

    name: str
    precision: Precision
    reference: Engine
    support: PlanSupport
    folder: Path
    opened: ExitStack

    def steps(self) -> Iterator[Step]:
        for name, action in (("build", self._build), ("PyTorch's answer", self._load)):
            yield (step := self._step(name, action))
            if not step.ok:
                return
        has_shapes = criteria_of(self.reference.manifest).free_axes
        yield self._step("other shapes" if has_shapes else "other frames", self._compare)
        if self.reference.manifest.adaptable:
            yield self._step("other weights", self._swap_weights)
        yield self._step("speed", self._time)

    def _step(self, name: str, action: Callable[[], str]) -> Step:
        try:
            return Step(self.name, self.precision, name, True, action())
        except Exception as error:  # Any exception from a driver must appear in the report.
            detail = str(error) if isinstance(error, UsctError) else f"{type(error).__name__}: {error}"
            return Step(self.name, self.precision, name, False, detail)

    def _build(self) -> str:
        self.path = model_path(self.name, ".onnx")
        if self.precision != "fp32":
            self.path = self.folder / f"{self.name}.onnx"
            self.path.write_bytes(reduced_model(self.name, self.precision))
        if not self.support.builds_plans:
            PlanGraph(graphs.parsed(self.path.read_bytes()), self.reference.manifest).require_valid()
            return "no plan was built; the graph keeps TensorRT 10.3's rules"
        manifest, _ = export_plan(self.path, plan := self.folder / f"{self.name}.plan", binding=self.support.binding)
        self.path = plan if self.support.runs_plans else self.path
        return f"{manifest.tensorrt_package} {manifest.tensorrt_version} built {plan.stat().st_size / 1e6:.1f} MB"

    def _load(self) -> str:
        self.engine = engine = self.opened.enter_context(load(self.path, binding=self.support.binding))
        answer = engine.outputs(engine.test_frame(engine.manifest))
        findings = selftest.against_record(engine.manifest, answer)
        return f"on {engine.backend.name}, {_nearest_limit(findings)}"

    def _compare(self) -> str:
        """Compare with the reference on the built-in frames, and then on the typical frame.

        Where the model allows it, the built-in frames differ in shape and the typical frame is the largest.
        """
        require_equivalence(self.reference.outputs, self.engine.outputs, self.engine.manifest)
        found = self._require_agreement(self.reference, self.engine)
        if self.precision == "fp32" and self.engine.backend.name == self.reference.backend.name:
            return "it ran them; this back end is the reference, so there is nothing to compare it with"
        return f"against single precision on the CPU, {found}"

    def _swap_weights(self) -> str:
        with _with_other_weights(self.reference) as expected, _with_other_weights(self.engine) as swapped:
            found = self._require_agreement(expected, swapped)
            self._require_agreement(self.reference, self.engine)
        return f"swapped in and back out; {found}"

    def _time(self) -> str:
        frame = model_of(self.engine).typical_frame()
        seconds = timing.seconds_each(self.engine, timing.cold_pool(lambda _: frame), TIMED_FRAMES)
        p50_ms = timing.Timing.of(seconds).p50_ms
        return f"{p50_ms} ms for a frame of {frame.shape}, with its checks, on {self.engine.backend.name}"

    def _require_agreement(self, expected: Engine, got: Engine) -> str:
        frame = expected.prepared(model_of(expected).typical_frame())
        manifest = got.manifest
        return _nearest_limit(
            criteria_of(manifest).findings(expected.outputs(frame), got.outputs(frame), manifest.budget)
        )


def _with_other_weights(engine: Engine) -> Engine:
    """Return a new engine with the adaptable weights scaled, and with no self-test.

    No PyTorch answer is stored for these weights, so the caller compares with the same weights on the CPU.
    """
    manifest: Manifest = engine.manifest
    weights = {name: Tensor.of(WEIGHT_SCALE * tensor.values) for name, tensor in manifest.adaptable.items()}
    return engine_on(engine.backend.updated(msgspec.structs.replace(manifest, adaptable=weights, self_test={})))


def _nearest_limit(findings: list[Finding]) -> str:
    """Describe the finding that uses the largest share of its limit. Raise CheckError if it exceeds that limit."""
    worst = max(findings, key=lambda finding: finding.share)
    if not worst.holds:
        raise CheckError(str(worst))
    return str(worst)
