"""The export criteria of A2A: its dynamic axes, its plan's shapes, and the comparison of two engines."""

import math

import numpy as np
import onnx
from scipy.ndimage import uniform_filter

from usct_edge.export.criteria.base import Criteria, Frame, Shapes
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.manifest import Budget
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.engines.selftest import Finding, Outputs
from usct_edge.runtime.models.a2a.engine import A2AEngine
from usct_edge.runtime.models.a2a.limits import MAX_APERTURES, MAX_SAMPLES, MIN_APERTURES
from usct_edge.runtime.models.a2a.manifest import A2AManifest

PATCH = 5  # the side in pixels: large enough to average out a speckle null, and too small to hide a local artefact
USUAL_SIDE = 1024  # By default, a plan takes frames of at least this height and width, in pixels.
LAST_BAND_KERNEL = "network.kernels.0"
SMALLEST_PLAN = 7, 64, 64  # the (N, H, W) that a plan must take to run its own tests


class A2ACriteria(Criteria):
    """The criteria for the denoiser. Frames are IQ of shape (N, H, W, 2), and errors are in dB and rad."""

    manifest: A2AManifest
    # All three limits correspond to an error of 5% of the signal, at any phase. The worst pixels are speckle nulls.
    budget = Budget(0.5, 12.0, 0.05)
    single_precision_rad = 1e-3

    @property
    def free_axes(self) -> dict[int, str]:
        return ({} if self.manifest.apertures else {0: "apertures"}) | {1: "rows", 2: "columns"}

    def plan_shapes(self, largest: tuple[int, ...] | None) -> Shapes | None:
        fixed_apertures = self.manifest.apertures
        fitted = self.manifest.shape
        largest = largest or (MAX_APERTURES, *(max(USUAL_SIDE, size) for size in fitted[1:]))
        if 0 in largest or largest[0] > MAX_APERTURES:
            raise UsctError(f"--largest is N,H,W, each at least 1, with an N of at most {MAX_APERTURES}.")
        apertures, height, width = map(max, largest, SMALLEST_PLAN)
        largest = fixed_apertures or apertures, height, width
        if math.prod(largest) > MAX_SAMPLES:
            raise UsctError(
                f"This plan needs room for {largest[0]} sub-apertures. At {height} x {width} pixels that is "
                f"{math.prod(largest):,} samples, and the limit is {MAX_SAMPLES:,}. Pass a smaller --largest."
            )
        return Shapes((fixed_apertures or MIN_APERTURES, 1, 1, 2), (*map(min, fitted, largest), 2), (*largest, 2))

    def stage_cut(self, graph: onnx.GraphProto) -> str | None:
        """Return the output of the transpose that ends the band filter, or None if there is none.

        That transpose puts the channels last, which is free only within one ONNX Runtime session.
        """
        filtered = [node.output[0] for node in graph.node if LAST_BAND_KERNEL in node.input]
        return next((n.output[0] for n in graph.node if n.op_type == "Transpose" and n.input[0] in filtered), None)

    def damaged(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """Return a copy with a dead sub-aperture, phase offsets, more noise, and zeros outside a sector."""
        apertures, height, width, _ = frame.shape
        iq = (frame + 0.3 * frame.std(dtype=float) * rng.standard_normal(frame.shape)) @ [1, 1j]
        iq *= (
            np.exp(1j * rng.normal(0, 0.4, (apertures, 1, 1)))
            * (np.arange(apertures) != rng.integers(apertures))[:, None, None]
        )
        z, x = np.ogrid[0 : 1 : height * 1j, -1 : 1 : width * 1j]
        return np.stack([iq.real, iq.imag], 3).astype(np.float32) * (abs(x) <= 0.4 + 2 * z)[..., None]

    def _synthetic(self, rng: np.random.Generator) -> tuple[Frame, Frame, Frame]:
        """Return three synthetic frames with different shapes, to exercise the dynamic axes."""
        frame = A2AEngine.test_frame(self.manifest)
        fixed_apertures = self.manifest.apertures
        return (
            frame,
            np.concatenate([frame, 0.9 * frame])[: fixed_apertures or 7].swapaxes(1, 2),
            frame[: fixed_apertures or 2, :1:-1, :32],
        )

    def _model_findings(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]:
        expected_compound, got_compound = (
            outputs["denoised"].astype(float).sum(0) @ [1, 1j] for outputs in (expected, got)
        )
        has_signal = expected_compound != 0
        levels = expected["bmode_db"]
        dark = has_signal & (levels <= np.quantile(levels[has_signal], 0.25))
        phase_rad = budget.phase_rad if budget and budget.phase_rad else self.single_precision_rad
        limits = selftest.tolerance(A2AManifest.outputs[self.image], budget)
        patches = [
            uniform_filter(10 ** (outputs["bmode_db"].astype(float) / 10), PATCH).clip(1e-10)
            for outputs in (expected, got)
        ]
        return [
            Finding(
                "the worst patch is off by",
                float(abs(10 * np.log10(patches[1] / patches[0])).max()),
                limits.worst / 4,
                "dB",
            ),
            Finding(
                "the darkest quarter is off on average by",
                float(abs(got["bmode_db"] - levels)[dark].mean()),
                limits.mean,
                "dB",
            ),
            Finding(
                "the phase is off on average by",
                float(abs(np.angle(got_compound * expected_compound.conj()))[has_signal].mean()),
                phase_rad,
                "rad",
            ),
        ]
