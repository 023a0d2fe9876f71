"""The solver against closed forms, and the data sets made with it."""

import numpy as np
import pytest
import torch
from conftest import SMALL_TOML
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d
from scipy.special import hankel2

from usct_edge.runtime import UsctError
from usct_edge.runtime.geometry import Geometry, read_geometry
from usct_edge.training.mux.phantoms import pelvis
from usct_edge.training.mux.solver import FIDELITIES, simulate


def in_band(traces, geometry, axis):
    return gaussian_filter1d(traces, 0.45 * geometry.rate_mhz / geometry.pulse_mhz, axis=axis)


def free_field(geometry, distance_mm, start_us, speed_m_s):
    """A Ricker pulse through the two-dimensional Green's function, as (time, receiver)."""
    phase = (np.pi * geometry.pulse_mhz * (np.arange(4096) / geometry.rate_mhz - geometry.pulse_peak_us)) ** 2
    omega = 2 * np.pi * np.fft.rfftfreq(4096, 1 / geometry.rate_mhz)[:, None].clip(1e-9)
    green = -0.25j * hankel2(0, omega * distance_mm * 1e3 / speed_m_s) * np.exp(1j * omega * start_us)
    return np.fft.irfft(np.fft.rfft((1 - 2 * phase) * np.exp(-phase))[:, None] * green, axis=0)[: geometry.samples]


@pytest.mark.parametrize("fidelity", FIDELITIES)
def test_a_uniform_medium_gives_the_greens_function(small, fidelity):
    frame = simulate(torch.full((small.rows, small.columns), 1500.0), small, FIDELITIES[fidelity]).numpy()
    exact = free_field(small, small.distance_mm[1, 2, 10:31], small.paths[1].start_us, 1500)
    for path in small.through_paths:
        error = in_band(frame[path, 2, :, 10:31] - exact, small, 0)
        assert np.linalg.norm(error) < 0.05 * np.linalg.norm(in_band(exact, small, 0))


def test_a_step_in_speed_echoes_to_the_nearer_probe_with_its_reflection_coefficient(small):
    sos = torch.full((small.rows, small.columns), 1440.0)
    uniform = simulate(sos, small, FIDELITIES["fine"])
    sos[20:] = 1588
    echo = (simulate(sos, small, FIDELITIES["fine"]) - uniform)[2, 2, :, 20:21].numpy()
    mirrored = (1588 - 1440) / (1588 + 1440) * free_field(small, np.array([2 * 19.5 * small.pixel_mm]), 0, 1440)
    echo, mirrored = in_band(echo, small, 0), in_band(mirrored, small, 0)
    # The map's bilinear ramp, one pixel wide, weakens the echo a little.
    assert 0.7 < np.vdot(echo, mirrored) / np.vdot(mirrored, mirrored) < 1
    assert np.corrcoef(echo.ravel(), mirrored.ravel())[0, 1] > 0.97


def test_waveforms_are_reciprocal(small_frame):
    there, back = small_frame[1, :, :, ::10], small_frame[3, :, :, ::10].transpose(2, 1, 0)
    assert np.linalg.norm(there - back) < 0.03 * np.linalg.norm(there)


def test_phantoms_hold_the_tissues_either_way_up():
    maps = np.stack([pelvis(Geometry(), np.random.default_rng(seed)) for seed in range(40)])
    assert maps.min() >= 1300 and maps.max() <= 3600
    assert 8 <= (maps.max((1, 2)) > 2500).sum() <= 28
    for speed in (1440, 1538, 1588):
        assert (abs(maps - speed) < 0.1).mean() > 0.03
    assert 10 <= (np.median(maps[:, :60], (1, 2)) > np.median(maps[:, -60:], (1, 2))).sum() <= 30


def test_a_data_set_resumes_to_the_same_files_and_refuses_other_settings(cli, small_data, tmp_path):
    command = "simulate", "usct", "--output", tmp_path, "--geometry", SMALL_TOML
    cli(*command, "--count", 2)
    min(tmp_path.glob("sos/*")).unlink()
    assert "Simulated 2 frames" in cli(*command, "--count", 3, "--workers", 2).output
    for path in tmp_path.glob("*/*.npy"):
        np.testing.assert_allclose(np.load(path), np.load(small_data / path.relative_to(tmp_path)), atol=1e-6)
    assert np.load(min(tmp_path.glob("data/*"))).shape == (1, 20, 200, 41)
    assert "another seed" in cli(*command, "--seed", 1, status=2).output


def test_a_users_own_map_is_simulated_if_it_is_in_metres_a_second(cli, small, tmp_path):
    command = "simulate", "usct", "--output", tmp_path / "out", "--geometry", SMALL_TOML, "--map", tmp_path / "m.npy"
    np.save(tmp_path / "m.npy", np.full((65, 41), 1.5))
    assert "must be in m/s" in cli(*command, status=2).output
    np.save(tmp_path / "m.npy", np.full((65, 41), 1500))
    cli(*command)
    peak_us = np.load(tmp_path / "out/data/m_data.npy")[0, 7, :, 20].argmax() / small.rate_mhz
    assert peak_us == pytest.approx(48 / 1.5 + 2.2 - 12, abs=0.5)


@given(st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]))
def test_a_geometry_reads_alike_from_any_editor(tmp_path_factory, small, newline, mark):
    path = tmp_path_factory.mktemp("toml") / "g.toml"
    path.write_bytes((mark + SMALL_TOML.read_text().replace("\n", newline)).encode())
    assert read_geometry(path) == small


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("row = 3", "unknown field `row`"),
        ("pixel_mm = 0.000375", "positions are in mm"),
        ("rows = 801", "set its start_us"),
        ("sources = [10, 5]", "rise from left to right"),
        ("sources = [0.005, 0.03, 0.055]", "positions are in mm"),
        ("rate_mhz = 10e6", "rate_mhz"),
        ("pixel_mm = nan", "pixel_mm"),
        ('paths = [{source = "body", receiver = "body"}]', "each pairing"),
    ],
)
def test_a_wrong_geometry_names_its_fault(tmp_path, text, message):
    (tmp_path / "g.toml").write_text(text)
    with pytest.raises(UsctError, match=message):
        read_geometry(tmp_path / "g.toml")
