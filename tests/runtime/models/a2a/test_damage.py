"""IQ that was clipped, wrapped around or partly zeroed is rejected by cause, and IQ that only resembles it is not."""

import numpy as np
import pytest

from tests.support.iq_scenes import complex_noise, scene
from usct_edge.runtime import FrameError, load

IQ = scene(shape=(64, 72), seed=3)[0]
PAIRS = np.stack([IQ.real, IQ.imag], 3) / abs(IQ.view(np.float32)).max()
Z, X = np.indices(IQ.shape[1:])


@pytest.fixture(scope="module")
def denoiser():
    with load("a2a", "cpu") as engine:
        yield engine


def zeroed(index, shape=IQ.shape):
    frame = IQ.copy()
    frame.reshape(shape)[index] = 0
    return frame


@pytest.mark.parametrize(
    ("frame", "code", "reason"),
    [
        (PAIRS.clip(-1e-4, 1e-4), "clipped", "at its peak"),
        (PAIRS.clip(-0.4, 0.4), "clipped", "at its peak"),
        ((PAIRS * 1e5).clip(-32768, 32767).astype(np.int16), "clipped", "at its peak"),
        (IQ / abs(IQ) * abs(IQ).clip(0, 1), "clipped", "at its peak"),
        (IQ / abs(IQ), "clipped", "100.0% of its values"),
        ((PAIRS * 1.5e5).astype(int).astype(np.int16), "overflow", "wrapped around"),
        (zeroed(np.s_[:, 30:40]), "lost-samples", "rows 30 to 39 of sub-aperture 0"),
        (zeroed(np.s_[2, :, 10:12]), "lost-samples", "columns 10 to 11 of sub-aperture 2"),
        (zeroed(np.s_[6000:6512], -1), "lost-samples", "rows 20 to 25 of sub-aperture 1"),
        (zeroed(np.s_[-1000:], -1), "lost-samples", "rows 51 to 63 of sub-aperture 3"),
    ],
)
def test_damage_is_rejected_by_its_cause(denoiser, frame, code, reason):
    with pytest.raises(FrameError, match=reason) as caught:
        denoiser(frame)
    assert caught.value.fault.code == code


@pytest.mark.parametrize(
    "frame",
    [
        (PAIRS * 32767).astype(np.int16),
        (PAIRS * 3).round().astype(np.int8),
        PAIRS.astype(np.float16),
        PAIRS.clip(-0.9, 0.9),
        np.tile(IQ[:, :8, :8], (8, 8)),
        IQ * (abs(X - 36) < 0.6 * (Z - 5)) * (np.hypot(X - 36, Z - 5) < 50),
        IQ * (abs(X - 36 - np.linspace(-0.9, 0.9, 4)[:, None, None] * Z) < 20),
        np.pad(IQ, ((0, 0), (9, 9), (9, 9))),
        complex_noise(np.random.default_rng(0), 2, 1950, 96),
    ],
    ids=["full scale", "few bits", "half", "a few saturated", "tiled", "sector", "steered", "padded", "tall"],
)
def test_intact_iq_is_served(denoiser, frame):
    assert denoiser(frame).health.verdict == "ok"
