"""For each model: the frames to compare two of its engines on, and what must agree, in the user's own terms."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter

from usct_edge.runtime import selftest
from usct_edge.runtime.a2a.engine import A2AEngine
from usct_edge.runtime.manifest import A2AManifest, Budget, Manifest, MuxManifest
from usct_edge.runtime.mux.health import assess
from usct_edge.runtime.mux.limits import Limits
from usct_edge.runtime.mux.synthetic import synthetic_frame
from usct_edge.runtime.selftest import Finding, Outputs

Frame = NDArray[Any]  # as a back end takes it
WEAK, STRONG = np.float32(1e-6), np.float32(1e5)
PATCH = 5  # pixels each way: enough to fill a null of the speckle, and too few to hide a blotch


class Criteria(ABC):
    image: ClassVar[str]  # the output that users look at
    unit: ClassVar[str]
    budget: ClassVar[Budget]  # the default, for reduced precision

    def __init__(self, manifest: Any) -> None:
        self.manifest = manifest

    def trials(self) -> Iterator[tuple[str, Frame]]:
        """Built-in frames. They differ from the one traced in every value, so none of it can have been baked in."""
        rng = np.random.default_rng(0)
        clean, other, third = self._synthetic(rng)
        yield "clean", clean
        yield "faulty", self.damaged(other, rng)
        yield "very weak", other * WEAK
        yield "very strong", third * STRONG

    def findings(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]:
        found = list(selftest.findings(expected, got, budget))
        return found + self._particular(expected, got, budget) if all(np.isfinite(f.value) for f in found) else found

    @abstractmethod
    def damaged(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """A copy, as a failing probe would give it."""

    @abstractmethod
    def _synthetic(self, rng: np.random.Generator) -> tuple[Frame, Frame, Frame]: ...

    @abstractmethod
    def _particular(self, expected: Outputs, got: Outputs, budget: Budget | None) -> list[Finding]: ...


class MuxCriteria(Criteria):
    manifest: MuxManifest
    image, unit, budget = "sos", "m/s", Budget(1.0, 50.0)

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


class A2ACriteria(Criteria):
    manifest: A2AManifest
    # An error of 5% of the signal, in any direction, gives all three: the worst pixels are nulls of the speckle.
    image, unit, budget = "bmode_db", "dB", Budget(0.5, 12.0, 0.05)
    single_precision_rad = 1e-3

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
        patches = [
            uniform_filter(10 ** (outputs["bmode_db"].astype(float) / 10), PATCH).clip(1e-10)
            for outputs in (expected, got)
        ]
        return [
            Finding(
                "the worst patch is off by",
                float(abs(10 * np.log10(patches[1] / patches[0])).max()),
                selftest.tolerance("bmode_db", budget)[1] / 4,
                "dB",
            ),
            Finding(
                "the darkest quarter is off on average by",
                float(abs(got["bmode_db"] - levels)[dark].mean()),
                selftest.tolerance("bmode_db", budget)[0],
                "dB",
            ),
            Finding(
                "the phase is off on average by",
                float(abs(np.angle(other * one.conj()))[shown].mean()),
                phase_rad,
                "rad",
            ),
        ]


def criteria_of(manifest: Manifest) -> Criteria:
    return MuxCriteria(manifest) if isinstance(manifest, MuxManifest) else A2ACriteria(manifest)
