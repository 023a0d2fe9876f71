"""The A2A simulators against physics, and the files that `simulate sau` writes."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy.signal import hilbert

from usct_edge.runtime.bundled import CHANNEL_SAMPLE
from usct_edge.runtime.channels.files import open_channels
from usct_edge.runtime.channels.imaging import beamform
from usct_edge.training.a2a.simulation import examples, random_scenes
from usct_edge.training.a2a.simulation.attenuated_echoes import attenuated_echoes, time_gain
from usct_edge.training.a2a.simulation.lossless_echoes import lossless_echoes
from usct_edge.training.a2a.simulation.probes import PROBES
from usct_edge.training.a2a.simulation.scan import Scan

each_array = pytest.mark.parametrize("array", PROBES)


def power_db(values):
    return 10 * np.log10(np.mean(abs(values) ** 2))


@cache
def tissue(array):
    return Scan("tissue", 3, 192, 0, array)


@each_array
def test_both_simulators_give_a_wires_echo_at_its_time_of_flight(array):
    probe = replace(PROBES[array], transmits=2)
    wire_m = probe.in_metres(np.array([9 + 60j]))
    ways_s = abs(wire_m - probe.element_x_m) / 1540
    expected_s = np.nanmin(probe.delays_s + ways_s, 1)[:, None] + ways_s
    for rf in (attenuated_echoes(probe, wire_m, np.ones(1), 0.5), lossless_echoes(probe, wire_m, np.ones(1))):
        found_s = (probe.record.start + abs(hilbert(rf, axis=1)).argmax(1)) / probe.sampling_hz
        assert abs(found_s - expected_s).max() * probe.centre_hz < 0.3


@each_array
def test_an_echo_loses_the_stated_db_and_its_band_moves_down(array):
    probe = replace(PROBES[array], transmits=3)
    wire_m = probe.in_metres(np.array([80j]))
    lossless, lossy = (attenuated_echoes(probe, wire_m, np.ones(1), db)[1, :, probe.elements // 2] for db in (0, 0.7))
    path_cm = 200 * wire_m.imag[0]
    mhz = np.fft.rfftfreq(len(lossy), 1e6 / probe.sampling_hz)
    before, after = abs(np.fft.rfft([lossless, lossy]))
    centre_mhz = probe.centre_hz / 1e6
    band = abs(mhz / centre_mhz - 1) < 0.3
    np.testing.assert_allclose(20 * np.log10(before / after)[band] / path_cm / mhz[band], 0.7, rtol=0.02)
    # A Gaussian spectrum moves down by its variance times the attenuation's slope, in nepers.
    shift_mhz = (0.74 * centre_mhz / 2.355) ** 2 * 0.7 / 8.686 * path_cm
    assert centre_mhz - np.average(mhz, weights=after**2) == pytest.approx(shift_mhz, rel=0.03)
    assert power_db(lossy * time_gain(probe, 0.7)[1, :, 0]) == pytest.approx(power_db(lossless), abs=0.3)


@each_array
def test_the_tissues_wire_lesion_cyst_and_speckle_are_as_stated(array):
    scan = tissue(array)
    envelope = abs(scan.clean.mean(0))
    x_m, z_m = scan.grid.positions_m()
    found = (x_m + 1j * z_m).flat[(envelope * scan.regions["roi_wire"]).argmax()]
    assert abs(found / PROBES[array].scale - 0.068j) < 3e-4
    speckle, cyst, lesion = (envelope[scan.regions[f"roi_{name}"]] for name in ("signal", "noise", "faint"))
    # Off the axis, the elements' directivity takes up to 2 dB more from the phased array's image.
    assert power_db(lesion) - power_db(speckle) == pytest.approx(-9, abs=1 if array == "linear" else 2)
    assert power_db(cyst) - power_db(speckle) < -17  # Only side lobes fill it.
    assert speckle.mean() / speckle.std() == pytest.approx(1.91, abs=0.15)  # Rayleigh statistics


def test_the_noise_is_band_limited_and_rises_with_the_time_gain():
    scan = tissue("linear")
    noise = scan.noisy_channels(10) - scan.echoes
    gain = time_gain(replace(PROBES["linear"], transmits=3), 0.5)
    assert power_db(noise[:, -50:]) - power_db(noise[:, :50]) == pytest.approx(
        power_db(gain[:, -50:]) - power_db(gain[:, :50]), abs=0.5
    )
    spectra = np.fft.rfft(noise / gain, axis=1)
    mhz = np.fft.rfftfreq(noise.shape[1], 1 / 20)
    low, centre, high, outside = (power_db(spectra[:, abs(mhz - at) < 0.2]) for at in (3.5, 5, 6.5, 9.5))
    assert [low, high] == pytest.approx([centre, centre], abs=0.5) and outside < centre - 35


@each_array
def test_a_channel_file_has_the_stated_snr_and_is_scored_as_it_is(cli, tmp_path, array):
    path = tmp_path / "tissue.npz"
    options = "--array", array, "--apertures", 2, "--snr-db", 7, "--size", 96, "--frames", 2
    cli("simulate", "sau", "--scene", "tissue", "--channels", *options, "--output", path)
    with np.load(path) as scene, open_channels(path) as frames:
        clean, signal = scene["clean"], scene["roi_signal"]
        images = np.stack([beamform(frame).iq for frame in frames])
    for image in images:
        assert power_db(clean[:, signal]) - power_db((image - clean)[:, signal]) == pytest.approx(7, abs=0.01)
    assert power_db(images[0] - images[1]) - power_db(images - clean) == pytest.approx(3, abs=0.3)
    plain, _, truth = json.loads(cli("eval", "a2a", "--data", path, "--json").stdout)["scores"].values()
    assert -12 < plain["error_db"] < -3 and truth["gcnr"] > plain["gcnr"]


def test_too_many_frames_of_channel_data_are_refused(cli, tmp_path):
    options = "--channels", "--array", "linear", "--frames", 1000, "--output", tmp_path / "a.npz"
    assert "at most 439 frames" in cli("simulate", "sau", *options, status=2).output


def test_the_bundled_channel_data_matches_its_noise_free_compound():
    with np.load(CHANNEL_SAMPLE) as scene, open_channels(CHANNEL_SAMPLE) as frames:
        clean = scene["clean_compound"] @ [1, 1j]
        iq, health = beamform(frames[0])
    assert np.vdot(clean, iq.mean(0)) / np.vdot(clean, clean) == pytest.approx(1, abs=0.02)
    assert not health.dead_channels + health.noisy_channels and CHANNEL_SAMPLE.stat().st_size < 450_000


@pytest.mark.parametrize(
    ("listeners", "least", "most"),
    [([slice(0, None, 2), slice(1, None, 2)], 0.95, 1), ([slice(0, 32), slice(32, 64)], 0, 0.5)],
)
def test_only_interleaved_receive_splits_share_their_speckle(listeners, least, most):
    torch.manual_seed(0)
    scanner = random_scenes.Scanner(2, 0.5, [(0, -2)] * 2, listeners, 0, (-16, 50), (0.5, 0.5), 1)
    speckle = torch.randn(3000, 1, dtype=torch.complex64)
    images = random_scenes._images(scanner, torch.rand(3000, 2), speckle, 64, np.random.default_rng(1))
    echoes, noise = (abs(np.corrcoef(pair.flatten(1).numpy())[0, 1]) for pair in images)
    assert least < echoes < most and noise < 0.15


def test_pixels_that_no_element_hears_leave_the_examples_finite(monkeypatch):
    scanner = random_scenes.Scanner(2, 0.9, [(0, -1e3)] * 2, [slice(None)] * 2, 2.5, (-200, 8), (2.5, 0.3), 1)
    monkeypatch.setattr(random_scenes.Scanner, "draw", lambda *_: scanner)
    bank = examples.Bank(1, 160, np.random.default_rng(0), torch.device("cpu"))
    assert not bank.noise[..., :50].any() and all(images.isfinite().all() for images in bank.draw(8))
