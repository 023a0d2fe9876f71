"""How a denoiser is traced, which frames its plan takes, and what must agree between two of its engines."""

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
from usct_edge.runtime.models.a2a.limits import FEWEST_APERTURES, MOST_APERTURES, MOST_SAMPLES
from usct_edge.runtime.models.a2a.manifest import A2AManifest

PATCH = 5  # pixels each way: enough to fill a null of the speckle, and too few to hide a blotch
USUAL_SIDE = 1024  # pixels, up to which a plan takes frames by default
LAST_BAND_KERNEL = "network.kernels.0"
SMALLEST_PLAN = 7, 64, 64  # what its own tests need


class A2ACriteria(Criteria):
    manifest: A2AManifest
    # An error of 5% of the signal, in any direction, gives all three: the worst pixels are nulls of the speckle.
    budget = Budget(0.5, 12.0, 0.05)
    single_precision_rad = 1e-3

    @property
    def free_axes(self) -> dict[int, str]:
        return ({} if self.manifest.apertures else {0: "apertures"}) | {1: "rows", 2: "columns"}

    def plan_shapes(self, largest: tuple[int, ...] | None) -> Shapes:
        only, fitted = self.manifest.apertures, self.manifest.shape
        largest = largest or (MOST_APERTURES, *(max(USUAL_SIDE, size) for size in fitted[1:]))
        if 0 in largest or largest[0] > MOST_APERTURES:
            raise UsctError(f"--largest is N,H,W, each at least 1, with an N of at most {MOST_APERTURES}.")
        apertures, height, width = map(max, largest, SMALLEST_PLAN)
        largest = only or apertures, height, width
        if math.prod(largest) > MOST_SAMPLES:
            raise UsctError(
                f"This plan needs room for {largest[0]} sub-apertures. At {height} x {width} pixels that is "
                f"{math.prod(largest):,} samples, and the limit is {MOST_SAMPLES:,}. Pass a smaller --largest."
            )
        return Shapes((only or FEWEST_APERTURES, 1, 1, 2), (*map(min, fitted, largest), 2), (*largest, 2))

    def stage_cut(self, graph: onnx.GraphProto) -> str | None:
        """The band filter ends by putting its channels last, which costs nothing only within one session."""
        filtered = [node.output[0] for node in graph.node if LAST_BAND_KERNEL in node.input]
        return next((n.output[0] for n in graph.node if n.op_type == "Transpose" and n.input[0] in filtered), None)

    def damaged(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """A dead sub-aperture, phase offsets, more noise, and zeros outside a sector."""
        apertures, height, width, _ = frame.shape
        iq = (frame + 0.3 * frame.std(dtype=float) * rng.standard_normal(frame.shape)) @ [1, 1j]
        iq *= (
            np.exp(1j * rng.normal(0, 0.4, (apertures, 1, 1)))
            * (np.arange(apertures) != rng.integers(apertures))[:, None, None]
        )
        z, x = np.ogrid[0 : 1 : height * 1j, -1 : 1 : width * 1j]
        return np.stack([iq.real, iq.imag], 3).astype(np.float32) * (abs(x) <= 0.4 + 2 * z)[..., None]

    def _synthetic(self, rng: np.random.Generator) -> tuple[Frame, Frame, Frame]:
        """Of different shapes."""
        frame, only = A2AEngine.test_frame(self.manifest), self.manifest.apertures
        return frame, np.concatenate([frame, 0.9 * frame])[: only or 7].swapaxes(1, 2), frame[: only or 2, :1:-1, :32]

    def _particular(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]:
        one, other = (outputs["denoised"].astype(float).sum(0) @ [1, 1j] for outputs in (expected, got))
        shown, levels = one != 0, expected["bmode_db"]
        dark = shown & (levels <= np.quantile(levels[shown], 0.25))
        phase_rad = budget.phase_rad if budget and budget.phase_rad else self.single_precision_rad
        limits = selftest.tolerance(self.manifest.outputs[self.image], budget)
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
                float(abs(np.angle(other * one.conj()))[shown].mean()),
                phase_rad,
                "rad",
            ),
        ]
