"""Many transmits, motion between them, and the gain by depth."""

import numpy as np
import pytest

from tests.support import echoes
from tests.support.iq_scenes import complex_noise, error_db, scene
from usct_edge.runtime import load, open_channels, open_iq
from usct_edge.runtime.models.a2a.checks import as_pairs


@pytest.fixture(scope="module")
def denoiser():
    with load("a2a", "cpu") as engine:
        yield engine


@pytest.mark.parametrize(("transmits", "groups"), [(9, 5), (12, 4), (21, 7)])
def test_over_eight_transmits_are_grouped_with_their_compound_kept(denoiser, tmp_path, transmits, groups):
    stack = scene(transmits, 30, (64, 72))[0]
    np.save(tmp_path / "iq.npy", stack.transpose(1, 2, 0))
    with open_iq(tmp_path / "iq.npy") as frames:
        result = denoiser(frames[0])
    assert len(result.iq) == groups and error_db(as_pairs(stack).mean(0) @ [1, 1j], stack.mean(0)) < -100
    assert error_db(result.iq.mean(0), stack.mean(0)) < -15


@pytest.mark.parametrize(
    ("step_rad", "verdict"), [(0, "ok"), (0.15, "ok"), (0.65, "degraded"), (np.pi / 4, "degraded")]
)
def test_a_compound_that_motion_has_cancelled_is_not_ok(denoiser, step_rad, verdict):
    rng = np.random.default_rng(0)
    moves = np.arange(96) < 64
    frame = complex_noise(rng, 96, 96) * np.exp(1j * step_rad * np.arange(8)[:, None, None] * moves)
    health = denoiser(frame + 0.1 * complex_noise(rng, 8, 96, 96)).health
    assert health.verdict == verdict
    assert health.cancelled_share == pytest.approx(2 / 3 if verdict == "degraded" else 0, abs=0.05)


def test_sub_apertures_that_share_no_speckle_are_not_taken_for_motion(denoiser):
    assert denoiser(complex_noise(np.random.default_rng(0), 8, 96, 96)).health.cancelled_share == 0


def levels_db(bmode):
    return np.array([np.median(band) for band in np.array_split(bmode, 8)])


def test_a_fading_bmode_is_levelled_and_a_dark_layer_stays_dark():
    rng = np.random.default_rng(0)
    depth = np.linspace(0, 1, 240)[:, None]
    even = complex_noise(rng, 240, 64) + 0.05 * complex_noise(rng, 3, 240, 64)
    with load("a2a", "cpu", depth_gain=True, dynamic_range_db=120) as engine:
        fading = engine(even * 10 ** (-40 * depth / 20))
        layered = engine(even * np.where(abs(depth - 0.5) < 0.2, 0.03, 1))
    assert np.ptp(levels_db(fading.bmode)) < 12 and np.ptp(levels_db(fading.bmode)[2:-1]) < 2
    assert not layered.depth_gain_db.any()
    shown_db = 20 * np.log10(abs(fading.iq.mean(0)) / fading.reference) + fading.depth_gain_db
    np.testing.assert_allclose(shown_db[:200], fading.bmode[:200], atol=0.02)


def test_channel_data_gets_that_gain_by_default_and_its_iq_does_not(denoiser, tmp_path):
    scan = echoes.tissue()
    loss = 10 ** np.linspace(0, -1.5, scan["channels"].shape[1])[:, None]
    np.savez(tmp_path / "scan.npz", **scan | {"channels": scan["channels"] * loss})
    with open_channels(tmp_path / "scan.npz") as frames:
        levelled = denoiser(frames[0])
    plain = denoiser(levelled.beamformed)
    assert levelled.depth_gain_db[-1] > 10 and plain.depth_gain_db is None
    np.testing.assert_array_equal(levelled.iq, plain.iq)
