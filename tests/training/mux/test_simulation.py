"""The solver against closed forms, and the data sets made with it."""

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d
from scipy.special import hankel2

from tests.conftest import SMALL_TOML
from usct_edge.runtime import UsctError
from usct_edge.runtime.models.mux.frames import open_frames
from usct_edge.runtime.models.mux.geometry import Geometry, read_geometry
from usct_edge.training.mux.scoring.lesions import masses
from usct_edge.training.mux.simulation import fast_solver, phantoms, reference_solver


def simulate(sos, geometry, solver):
    if solver == "numba":
        return fast_solver.simulate(np.float32(sos), geometry)
    return reference_solver.simulate(
        torch.tensor(np.float32(sos)), geometry, reference_solver.FIDELITIES[solver]
    ).numpy()


def in_band(traces, geometry, axis):
    return gaussian_filter1d(traces, 0.45 * geometry.rate_mhz / geometry.pulse_mhz, axis=axis)


def free_field(geometry, distance_mm, start_us, speed_m_s):
    """A Ricker pulse through the two-dimensional Green's function, as (time, receiver)."""
    phase = (np.pi * geometry.pulse_mhz * (np.arange(4096) / geometry.rate_mhz - geometry.pulse_peak_us)) ** 2
    omega = 2 * np.pi * np.fft.rfftfreq(4096, 1 / geometry.rate_mhz)[:, None].clip(1e-9)
    green = -0.25j * hankel2(0, omega * distance_mm * 1e3 / speed_m_s) * np.exp(1j * omega * start_us)
    return np.fft.irfft(np.fft.rfft((1 - 2 * phase) * np.exp(-phase))[:, None] * green, axis=0)[: geometry.samples]


@pytest.mark.parametrize("solver", ["numba", *reference_solver.FIDELITIES])
def test_a_uniform_medium_gives_the_greens_function(small, solver):
    frame = simulate(np.full((small.rows, small.columns), 1500.0), small, solver)
    exact = free_field(small, small.distance_mm[1, 2, 10:31], small.paths[1].start_us, 1500)
    for path in small.through_paths:
        error = in_band(frame[path, 2, :, 10:31] - exact, small, 0)
        assert np.linalg.norm(error) < 0.05 * np.linalg.norm(in_band(exact, small, 0))


@pytest.mark.parametrize("solver", ["numba", "fine"])
def test_a_step_in_speed_echoes_to_the_nearer_probe_with_its_reflection_coefficient(small, solver):
    sos = np.full((small.rows, small.columns), 1440.0)
    uniform = simulate(sos, small, solver)
    sos[20:] = 1588
    echo = (simulate(sos, small, solver) - uniform)[2, 2, :, 20:21]
    mirrored = (1588 - 1440) / (1588 + 1440) * free_field(small, np.array([2 * 19.5 * small.pixel_mm]), 0, 1440)
    echo, mirrored = in_band(echo, small, 0), in_band(mirrored, small, 0)
    # The map's bilinear ramp, one pixel wide, weakens the echo a little.
    assert 0.7 < np.vdot(echo, mirrored) / np.vdot(mirrored, mirrored) < 1
    assert np.corrcoef(echo.ravel(), mirrored.ravel())[0, 1] > 0.97


def test_waveforms_are_reciprocal(small_frame):
    there, back = small_frame[1, :, :, ::10], small_frame[3, :, :, ::10].transpose(2, 1, 0)
    assert np.linalg.norm(there - back) < 0.03 * np.linalg.norm(there)


@pytest.mark.parametrize("with_bone", [False, True])
def test_the_fast_solver_is_as_near_to_the_fine_one_as_deepwave_is_on_its_grid(small, with_bone):
    odd = msgspec.structs.replace(small, sources=(0.0, 7.3, 29.8), receivers=(0.2, 5.1, 11.0, 17.77, 24.4, 30.0))
    sos = phantoms.pelvis(odd, np.random.default_rng(1)).clip(max=1735)
    sos[30:38, 22:35] = 3514 if with_bone else 1440
    fine, ours, deepwave = (in_band(simulate(sos, odd, solver), odd, 2) for solver in ("fine", "numba", "fast"))
    after_direct = np.arange(odd.samples)[:, None] / odd.rate_mhz > odd.arrival_us(1400)[:, :, None] + 7
    after_direct[odd.through_paths] = True
    for path, kept in enumerate(after_direct):
        errors = [
            np.linalg.norm((frame - fine)[path][kept]) / np.linalg.norm(fine[path][kept]) for frame in (ours, deepwave)
        ]
        assert errors[0] < min(errors[1] + 0.02, 0.3), path


def test_rows_that_the_fast_solver_skips_could_not_have_been_heard(small, monkeypatch):
    sos = phantoms.pelvis(small, np.random.default_rng(2))
    sos[40:48, 5:20] = 3514
    skipping = fast_solver.simulate(sos, small)
    monkeypatch.setattr(fast_solver, "FRONT_CELLS", 10_000)
    assert abs(in_band(fast_solver.simulate(sos, small) - skipping, small, 2)).max() < 1e-5 * abs(skipping).max()


@given(st.integers(0, 1000))
def test_every_absorber_lets_the_waves_die_away(small, seed):
    long = msgspec.structs.replace(small, samples=800, sources=2, receivers=5)
    rng = np.random.default_rng(seed)
    frame = fast_solver.simulate(phantoms.phantom(long, rng), long, fast_solver.Absorber.drawn(rng))
    assert abs(frame[:, :, -100:]).max() < 0.01 * abs(frame).max()


def test_phantoms_hold_the_tissues_and_lesions_of_either_sign():
    geometry = Geometry()
    maps = np.stack([phantoms.phantom(geometry, np.random.default_rng(seed)) for seed in range(60)])
    assert maps.min() >= 1300 and maps.max() <= 3600
    assert 6 <= (maps.max((1, 2)) > 2500).sum() <= 24
    for speed in (1440, 1538, 1588):
        assert 0.02 < (abs(maps - speed) < 0.1).mean() < 0.3
    contrasts = np.array([mass.contrast_m_s(sos) for sos in maps for mass in masses(sos, geometry)])
    assert (contrasts > 0).sum() >= 15 and (contrasts < 0).sum() >= 15
    assert any(np.ptp(phantoms.gel(geometry, np.random.default_rng(seed))) == 0 for seed in range(20))


def test_compact_frames_give_the_same_maps_from_an_eighth_of_the_space(cli, engine, tmp_path):
    frames, sizes = [], []
    for name, options in (("whole", ()), ("compact", ("--compact",))):
        cli("simulate", "usct", "--output", tmp_path / name, "--count", 1, "--seed", 3, *options)
        (path,) = (tmp_path / name).glob("data/*")
        with open_frames(path, engine.geometry) as stack:
            frames.append(np.array(stack[0]))
        sizes.append(path.stat().st_size)
    assert abs(engine(frames[0]).sos - engine(frames[1]).sos).mean() < 0.1 and sizes[0] > 8 * sizes[1]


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


@pytest.mark.parametrize("options", [[], ["--compact"]])
def test_files_that_were_cut_are_made_again_and_a_killed_run_s_files_are_cleared(cli, tmp_path, options):
    command = "simulate", "usct", "--output", tmp_path, "--geometry", SMALL_TOML, "--count", 1, *options
    cli(*command)
    whole = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    waveforms, sos, geometry = (next(tmp_path.glob(pattern)) for pattern in ("data/*", "sos/*", "*.toml"))
    for path, length in ((waveforms, -1), (waveforms, 3), (sos, 0), (sos, 60), (geometry, 23)):
        path.write_bytes(whole[path][:length])
        path.with_name(f".{'a' * 32}.partial").touch()
        assert f"Simulated {int(path != geometry)} frames" in cli(*command).output
        assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == whole


def test_a_folder_of_maps_is_simulated_and_resumes_but_never_under_a_changed_map(cli, small, tmp_path):
    (maps := tmp_path / "maps" / "deeper").mkdir(parents=True)
    np.save(maps / "one_sos.npy", np.full((65, 41), 1450.0))
    np.savez(maps.parent / "two.npz", sos=np.stack([np.full((65, 41), speed) for speed in (1500, 1600)]))
    command = "simulate", "usct", "--output", tmp_path / "out", "--geometry", SMALL_TOML, "--map", maps.parent
    assert "Simulated 3 frames" in cli(*command).output and "3 were already there" in cli(*command).output
    for name, speed in (("one", 1.45), ("two_000000", 1.5), ("two_000001", 1.6)):
        peak_us = np.load(tmp_path / f"out/data/{name}_data.npy")[0, 7, :, 20].argmax() / small.rate_mhz
        assert peak_us == pytest.approx(48 / speed + 2.2 - 12, abs=0.5)
    np.save(maps / "one_sos.npy", np.full((65, 41), 1460.0))
    assert "for another map" in cli(*command, status=2).output


@given(st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]))
def test_a_geometry_reads_alike_from_any_editor(tmp_path_factory, small, newline, mark):
    path = tmp_path_factory.mktemp("toml") / "g.toml"
    path.write_bytes((mark + SMALL_TOML.read_text().replace("\n", newline)).encode())
    assert read_geometry(path) == small


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("row = 3", "unknown field `row`"),
        ("", "it is empty"),
        ("# rows = 401", "only comments"),
        ("pixel_mm = 0.000375", "pixel_mm is 0.000375, but must be in mm"),
        ("pixel_mm = 375", "pixel_mm is 375, but must be in mm"),
        ("pixel_mm = 0.0375", "depth of 15 mm that rows and pixel_mm give"),
        (SMALL_TOML.read_text().replace("0.75", "0.075").replace("= 12", "= 0"), "pixel_mm is 0.075"),
        ("pulse_mhz = 1000", "pulse_mhz is 1000, but must be in MHz"),
        ("pulse_peak_us = 1.1e-6", "pulse_peak_us is 1.1e-06.*microseconds"),
        ("pulse_peak_us = 1100", "pulse_peak_us is 1100.*microseconds"),
        (SMALL_TOML.read_text().replace("= 12", "= 12e-6"), "start_us from body to rectal.*microseconds"),
        ("sources = [0.5, 3.0, 6.0]", "all sources.*not cm"),
        ("receivers = [0, 2, 4]", "all receivers.*not cm"),
        ("rows = 801", "set its start_us"),
        ("sources = [10, 5]", "rise from left to right"),
        ("sources = [0.005, 0.03, 0.055]", "positions are in mm"),
        ("rate_mhz = 10e6", "rate_mhz is 1e.07, but must be in MHz"),
        ("pixel_mm = nan", "pixel_mm"),
        ('paths = [{source = "body", receiver = "body"}]', "each pairing"),
    ],
)
def test_a_wrong_geometry_names_its_fault(tmp_path, text, message):
    (tmp_path / "g.toml").write_text(text)
    with pytest.raises(UsctError, match=message):
        read_geometry(tmp_path / "g.toml")
