"""Failed channels are named and left out, and damaged frames are refused by cause."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import echoes
from tests.support.iq_scenes import error_db
from usct_edge.runtime import Channels, FrameError, beamform, open_channels
from usct_edge.runtime.channels.screening import screened


@pytest.fixture
def frame(saved, tissue):
    with open_channels(saved(tissue)) as frames:
        clean = frames[0]
    return clean + np.random.default_rng(0).normal(0, 0.02 * float(clean.std()), clean.shape).astype(np.float32)


def test_dead_and_noisy_channels_are_named_and_left_out(frame):
    rng, level = np.random.default_rng(1), float(frame.std())
    faulty, silenced = frame.copy(), frame.copy()
    faulty[..., 0] = 0
    faulty[..., 9:12] = rng.normal(0, 0.02 * level, (*frame.shape[:2], 3))
    faulty[..., 20] += rng.normal(0, 8 * level, frame.shape[:2])
    silenced[..., [0, 9, 10, 11, 20]] = 0
    before = faulty.copy()
    iq, health = beamform(faulty)
    assert (health.dead_channels, health.noisy_channels) == ([0, 9, 10, 11], [20])
    assert error_db(iq, beamform(silenced).iq) < -100 and np.array_equal(faulty, before)


def test_a_shadow_and_unequal_gains_are_not_failures(frame):
    gains = np.random.default_rng(2).uniform(0.6, 1.4, 32) * 10 ** (-np.linspace(-1, 1, 32).clip(0))
    health = beamform(frame * gains.astype(np.float32)).health
    assert health.dead_channels == health.noisy_channels == health.dead_transmits == []


@given(st.integers(0, 1000))
def test_a_few_wires_in_water_make_no_channel_fail(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    elements_m = echoes.array_m(radius_m=rng.choice([None, 0.02]))
    delays_s = np.where(np.eye(32)[rng.choice(32, 3)], 0, np.nan)
    scan = echoes.plain_form(elements_m, delays_s, **echoes.speckle(seed, rng.integers(1, 5)))
    scan["channels"] += rng.normal(0, rng.choice([0, 1e-3]) * scan["channels"].max(), scan["channels"].shape)
    np.savez(path := tmp_path_factory.mktemp("wires") / "scan.npz", **scan)
    with open_channels(path) as frames:
        health = screened(frames[0])[1]
    assert health.dead_channels == health.noisy_channels == []


def test_elements_that_are_off_by_design_are_not_dead(saved, tissue):
    channels = tissue["channels"].copy()
    channels[..., :20] = 0
    channels[1, :, 26:] = 0  # A multiplexer connects these in the other transmits only.
    with open_channels(saved(tissue, channels=channels, unused_elements=range(20))) as frames:
        assert beamform(frames[0]).health.dead_channels == []
    with open_channels(saved(tissue, channels=channels)) as frames, pytest.raises(FrameError, match="20 of the 32"):
        beamform(frames[0])


@pytest.mark.parametrize(("common", "own"), [(0, 0), (0.2, 0), (300, 0), (1, 3)])
def test_an_offset_in_iq_is_removed(saved, common, own):
    with open_channels(saved(echoes.tissue(is_iq=True), negate_q=False)) as frames:
        clean = frames[0]
    offsets = common * (1 + 1j) + own * np.exp(2j * np.pi * np.random.default_rng(0).random(32))
    error = error_db(beamform(clean + offsets * float(np.median(abs(clean)))).iq, beamform(clean).iq)
    assert error < (-20 if common else -200)


def test_a_silent_transmit_is_named(frame):
    frame[1] = 0
    assert beamform(frame).health.dead_transmits == [1]


def zeroed(frame, index, value=0):
    frame[index] = value
    return frame


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda frame: zeroed(frame, np.s_[2, 7, 5], np.nan), "not-finite"),
        (lambda frame: 0 * frame, "silent"),
        (lambda frame: frame.clip(-float(frame.std()), float(frame.std())), "clipped"),
        (lambda frame: zeroed(frame, np.s_[1, 200:230]), "lost-samples"),
        (lambda frame: frame[:2], "wrong-shape"),
        (lambda frame: frame + 0j, "wrong-shape"),
    ],
)
def test_a_damaged_frame_is_refused_by_cause(frame, damage, code):
    with pytest.raises(FrameError) as caught:
        beamform(damage(frame))
    assert caught.value.fault.code == code


def test_saturated_ringing_padding_and_any_number_type_are_accepted(frame):
    counts = (frame * (2000 / abs(frame).max())).round()
    counts[:, :30] = 2047 * np.sign(np.sin(np.arange(30) * 1.57 + 0.3))[:, None]
    counts[:, -20:] = 0
    expected = beamform(counts).iq
    for stored in (counts.astype(">i2"), counts.astype(float), np.asfortranarray(counts)):
        np.testing.assert_array_equal(beamform(Channels(stored, frame.beamforming)).iq, expected)
