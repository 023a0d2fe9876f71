"""Whether two implementations of a model give the same outputs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.a2a.engine import A2AEngine
from usct_edge.runtime.errors import CheckError
from usct_edge.runtime.manifest import A2AManifest, Manifest, MuxManifest
from usct_edge.runtime.mux.synthetic import synthetic_frame
from usct_edge.runtime.selftest import Outputs, mismatches

Model = Callable[[NDArray[np.float32]], Outputs]
Trials = Iterator[tuple[str, NDArray[np.float32]]]


class Difference(NamedTuple):
    largest: float
    unit: str

    def __str__(self) -> str:
        return f"{self.largest:.2g} {self.unit}"


def trial_frames(manifest: Manifest) -> Trials:
    """Frames that differ from the one traced in every value, so that none of it can have been baked in."""
    return _waveforms(manifest) if isinstance(manifest, MuxManifest) else _iq(manifest)


def _waveforms(manifest: MuxManifest) -> Trials:
    frame = synthetic_frame(manifest.geometry)
    yield "the self-test frame", frame
    noise = np.random.default_rng(0).standard_normal(frame.shape, np.float32) * frame.std()
    noisy = frame[:, ::-1, :, ::-1] + 0.01 * noise
    yield "a very weak, noisy frame", noisy * np.float32(1e-6)
    noisy[:, 0] += 10 * noise[:, 0]
    yield "a very strong frame with failed sources", noisy * np.float32(1e5)


def _iq(manifest: A2AManifest) -> Trials:
    """In other shapes too."""
    frame = A2AEngine.test_frame(manifest)
    yield "the self-test frame", frame
    fewer = frame[: manifest.apertures or 2, :1:-1, :32]
    yield "a very weak, small frame", fewer * np.float32(1e-6)
    more = np.concatenate([frame, frame[..., ::-1]])[: manifest.apertures or 7].swapaxes(1, 2).copy()
    more[0] = 0
    yield "a very strong frame with a dead sub-aperture", more * np.float32(1e5)


def require_equivalence(reference: Model, candidate: Model, manifest: Manifest) -> Difference:
    """Returns the largest difference between the images."""
    image, unit = ("sos", "m/s") if isinstance(manifest, MuxManifest) else ("bmode_db", "dB")
    worst = 0.0
    for name, frame in trial_frames(manifest):
        expected, got = reference(frame), candidate(frame)
        if found := mismatches(expected, got):
            raise CheckError(f"The exported model differs from its source on {name}: {found[0]}. Nothing was written.")
        worst = max(worst, float(abs(expected[image] - got[image]).max()))
    return Difference(worst, unit)
