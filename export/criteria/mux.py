"""The export criteria of MUX-USCT: its graph's input, and the comparison of two engines."""

import numpy as np

from usct_edge.export.criteria.base import Criteria, Frame
from usct_edge.runtime.core.manifest import Budget
from usct_edge.runtime.engines.selftest import Finding, Outputs
from usct_edge.runtime.models.mux.health import assess
from usct_edge.runtime.models.mux.limits import Limits
from usct_edge.runtime.models.mux.manifest import MuxManifest
from usct_edge.runtime.models.mux.synthetic import synthetic_frame


class MuxCriteria(Criteria):
    """The criteria for MUX-USCT. Frames are (path, source, time, receiver), and errors are in m/s."""

    manifest: MuxManifest
    budget = Budget(1.0, 50.0)

    def as_input(self, frame: Frame) -> Frame:
        return frame.reshape(-1, *frame.shape[2:])

    def damaged(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """Return a copy with one dead, one noisy and one weak transmitter, and a run of dead receivers."""
        geometry = self.manifest.geometry
        frame = frame.astype(np.float32)
        _, sources, _, receivers = frame.shape
        probes, elements = np.divmod(rng.choice(2 * sources, 3, replace=False), sources)
        dead, noisy, weak = (
            (geometry.fires == probe, element) for probe, element in zip(probes, elements, strict=True)
        )
        frame[dead] = 0
        frame[noisy] += 10 * frame[noisy].std() * rng.standard_normal(frame[noisy].shape, np.float32)
        frame[weak] *= 0.35
        first = rng.integers(receivers)
        frame[geometry.listens == rng.integers(2), :, :, first : first + 1 + receivers // 30] = 0
        return frame

    def _synthetic(self, rng: np.random.Generator) -> tuple[Frame, Frame, Frame]:
        frame = synthetic_frame(self.manifest.geometry)
        noisy = frame[:, ::-1, :, ::-1] + 0.01 * frame.std() * rng.standard_normal(frame.shape, np.float32)
        return frame, noisy, (frame + noisy) / 2

    def _model_findings(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]:
        expected_health, got_health = (assess(outputs, self.manifest.geometry, Limits()) for outputs in (expected, got))
        mismatches = sum(
            int((getattr(expected_health, kind).live != getattr(got_health, kind).live).sum())
            for kind in ("transmitters", "receivers")
        )
        return [Finding("the failed elements differ in", mismatches, 0, "places")]
