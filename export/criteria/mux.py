"""How MUX-USCT is traced, and what must agree between two of its engines."""

import numpy as np

from usct_edge.export.criteria.base import Criteria, Frame
from usct_edge.runtime.core.manifest import Budget
from usct_edge.runtime.engines.selftest import Finding, Outputs
from usct_edge.runtime.models.mux.health import assess
from usct_edge.runtime.models.mux.limits import Limits
from usct_edge.runtime.models.mux.manifest import MuxManifest
from usct_edge.runtime.models.mux.synthetic import synthetic_frame


class MuxCriteria(Criteria):
    manifest: MuxManifest
    budget = Budget(1.0, 50.0)

    def as_input(self, frame: Frame) -> Frame:
        return frame.reshape(-1, *frame.shape[2:])

    def damaged(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """A dead, a drowned and a weak transmitter, and a run of dead receivers."""
        geometry, frame = self.manifest.geometry, frame.astype(np.float32)
        _, sources, _, receivers = frame.shape
        probes, elements = np.divmod(rng.choice(2 * sources, 3, replace=False), sources)
        dead, drowned, weak = (
            (geometry.fires == probe, element) for probe, element in zip(probes, elements, strict=True)
        )
        frame[dead] = 0
        frame[drowned] += 10 * frame[drowned].std() * rng.standard_normal(frame[drowned].shape, np.float32)
        frame[weak] *= 0.35
        first = rng.integers(receivers)
        frame[geometry.listens == rng.integers(2), :, :, first : first + 1 + receivers // 30] = 0
        return frame

    def _synthetic(self, rng: np.random.Generator) -> tuple[Frame, Frame, Frame]:
        frame = synthetic_frame(self.manifest.geometry)
        noisy = frame[:, ::-1, :, ::-1] + 0.01 * frame.std() * rng.standard_normal(frame.shape, np.float32)
        return frame, noisy, (frame + noisy) / 2

    def _particular(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]:
        one, other = (assess(outputs, self.manifest.geometry, Limits()) for outputs in (expected, got))
        differ = sum(
            int((getattr(one, kind).live != getattr(other, kind).live).sum()) for kind in ("transmitters", "receivers")
        )
        return [Finding("the failed elements differ in", differ, 0, "places")]
