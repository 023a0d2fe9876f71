"""Waveforms with lost or wrapped samples are rejected by cause, and natural silence is not."""

import numpy as np
import pytest
from scipy.linalg import toeplitz

from usct_edge.runtime import FrameError
from usct_edge.runtime.models.mux.gap_check import GapCheck
from usct_edge.runtime.models.mux.synthetic import synthetic_frame


def gap_in(frame, geometry):
    return GapCheck(geometry).diagnose(frame, np.ones(frame.shape[:2], bool))


def water(geometry):
    """Return the noise-free direct waves in plain water, with a peak of 1."""
    time_us = np.arange(geometry.samples)[:, None] / geometry.rate_mhz
    phase = (np.pi * geometry.pulse_mhz * (time_us - geometry.arrival_us(1480)[:, :, None])) ** 2
    frame = (1 - 2 * phase) * np.exp(-phase) / np.sqrt(geometry.distance_mm[:, :, None] + 0.1)
    return frame / frame.max()


def with_echoes(geometry):
    """Return the waves in water, each followed by faint echoes that fade."""
    direct = water(geometry)
    echoes = 1e-2 * np.random.default_rng(0).normal(size=geometry.samples) * np.geomspace(1, 1e-3, geometry.samples)
    return direct + np.triu(toeplitz(echoes)).T @ direct


@pytest.mark.parametrize(
    ("shots", "first", "last", "kind"),
    [
        (np.s_[:, :], 500, 650, "f4"),
        (np.s_[1, 7], 500, 650, "i2"),
        (np.s_[2, 3], 801, 810, "f2"),
        (np.s_[3, 0], 0, 560, ">f4"),
        (np.s_[0, 9], 700, 999, "f4"),
    ],
)
def test_a_zeroed_stretch_of_any_shot_is_rejected(engine, sample, shots, first, last, kind):
    frame = sample[0].astype(kind)
    frame[shots][..., first : last + 1, :] *= 0
    with pytest.raises(FrameError, match=f"samples {first} to {last} of source") as caught:
        engine(frame)
    assert caught.value.fault.code == "lost-samples" and caught.value.health.verdict == "unusable"


def test_a_gap_in_a_failed_transmitters_shot_does_not_matter(engine, sample):
    frame = sample[0].copy()
    frame[:2, 4] = np.random.default_rng(0).normal(0, 600, (2, 1000, 161))
    frame[:2, 4, 500:650] = 0
    assert engine(frame).health.failed_transmitters == [4]


@pytest.mark.parametrize(("kind", "peak"), [("f4", 1), ("f2", 1), ("i2", 32000), ("i2", 2000), ("i2", 100)])
def test_the_silence_of_noise_free_frames_is_no_gap(small, kind, peak):
    for frame in (water(small), synthetic_frame(small), with_echoes(small)):
        scaled = frame * (peak / abs(frame).max())
        assert gap_in((scaled.round() if kind == "i2" else scaled).astype(kind), small) is None


@pytest.mark.parametrize("counts", [0.2, 0.3, 0.4, 0.6])
def test_noise_that_mostly_rounds_to_zero_is_no_gap(small, counts):
    frame = 32000 * water(small) + np.random.default_rng(0).normal(0, counts, small.frame_shape)
    assert gap_in(frame.round(), small) is None


def test_silence_that_ends_abruptly_before_the_arrival_is_no_gap(small):
    frame = water(small) + np.random.default_rng(0).normal(0, 1e-5, small.frame_shape)
    frame[1] = np.roll(frame[1], 50, 1)
    frame[1, :, :110] = 0
    assert gap_in(frame, small) is None
    frame[1, :, :142] = 0
    assert "samples 0 to 141 of source 0 on path 1" in gap_in(frame, small).reason


def test_a_gap_is_found_in_a_noise_free_frame(small):
    frame = with_echoes(small).astype(np.float16)
    frame[1, 2, 60:110] = 0
    assert "to 109 of source 2 on path 1" in gap_in(frame, small).reason


@pytest.mark.parametrize(("overload", "kind"), [(1.05, "i2"), (1.2, "f4"), (1.6, "i2")])
def test_int16_that_wrapped_around_is_rejected(engine, sample, overload, kind):
    counts = (sample[0] * (overload * 32767 / sample[0].max())).astype(np.int32)
    with pytest.raises(FrameError, match="wrapped around") as caught:
        engine(counts.astype(np.int16).astype(kind))
    assert caught.value.fault.code == "overflow"
