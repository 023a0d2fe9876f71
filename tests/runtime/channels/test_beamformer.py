"""The beamformer against point targets' known places and widths, a plain sum in NumPy, and PyMUST."""

import copy
import pickle
from functools import partial

import msgspec
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support import echoes
from tests.support.echoes import CENTRE_HZ, SPEED_M_S, WAVELENGTH_M, WIRES_M
from tests.support.iq_scenes import error_db
from usct_edge.runtime import ChannelOptions, Channels, Facts, Grid, UsctError, beamform, open_channels
from usct_edge.runtime.channels.formulas import phasor
from usct_edge.runtime.channels.grouping import group_count, transmit_groups

LINEAR, PHASED, CURVED = echoes.array_m(), echoes.array_m(32, 0.15e-3), echoes.array_m(48, 0.3e-3, 0.02)
FINE = Grid.of(np.arange(6e-3, 15e-3, 0.05e-3), np.arange(-4e-3, 4e-3, 0.05e-3))
NARROW_S = 2 * echoes.PULSE_S  # The demodulator passes all of this pulse's band.
SEQUENCES = {
    "one plane wave": (LINEAR, echoes.plane_delays_s(LINEAR, [0.1])),
    "21 plane waves": (LINEAR, echoes.plane_delays_s(LINEAR, np.linspace(-0.15, 0.15, 21))),
    "diverging, phased": (PHASED, echoes.diverging_delays_s(PHASED, [-1e-3 - 2e-3j, 1e-3 - 2e-3j])),
    "single elements": (LINEAR, np.where(np.eye(32)[::2], 0, np.nan)),
    "diverging, curved": (CURVED, echoes.diverging_delays_s(CURVED, [-2e-3 - 0.02j, -0.02j, 2e-3 - 0.02j])),
}


def image(path, **options):
    with open_channels(path, options=ChannelOptions(**options)) as frames:
        return beamform(frames[0]).iq, frames.grid


@pytest.mark.parametrize("name", SEQUENCES)
def test_wires_lie_at_their_places_on_the_default_grid(saved, name):
    iq, grid = image(saved(echoes.plain_form(*SEQUENCES[name])))
    assert echoes.position_errors_m(iq.mean(0), grid).max() < WAVELENGTH_M / 4
    assert (grid.apex_m is not None) == ("diverging" in name)
    assert len(iq) == {"one plane wave": 2, "21 plane waves": 7, "single elements": 4}.get(
        name, len(SEQUENCES[name][1])
    )
    if name == "diverging, curved":
        assert grid.apex_m == pytest.approx((0, -0.02), abs=1e-5)


@pytest.mark.parametrize("f_number", [1.0, 2.0])
def test_a_wire_is_as_wide_as_diffraction_and_as_long_as_the_pulse(saved, f_number):
    elements_m = echoes.array_m(96, 0.15e-3)
    scan = echoes.plain_form(elements_m, np.zeros((1, 96)), points_m=[10e-3j])
    grid = Grid.of(np.arange(9e-3, 11e-3, 1e-5), np.arange(-1.5e-3, 1.5e-3, 1e-5))
    envelope = abs(image(saved(scan), grid=grid, f_number=f_number)[0].mean(0))
    length_m, width_m = (1e-5 * np.count_nonzero(envelope.max(axis) > envelope.max() / 2) for axis in (1, 0))
    # An aperture that spans +-angle gives a sinc whose width at half its height is 0.603 wavelengths / sin(angle).
    assert width_m == pytest.approx(0.603 * WAVELENGTH_M / np.sin(np.arctan(0.5 / f_number)), rel=0.08)
    assert length_m == pytest.approx(2.355 * echoes.PULSE_S * SPEED_M_S / 2, rel=0.15)


def plain_sum(elements_m, delays_s, grid, f_number):
    """The compound by its definition, from the analytic signal at 40 samples a period."""
    times_s = np.arange(0, 26e-6, 1 / (40 * CENTRE_HZ))
    signals = echoes.analytic(elements_m, delays_s, times_s, pulse_s=NARROW_S)
    x_m, z_m = (at[..., None] for at in grid.positions_m())
    paths_s = abs(x_m + 1j * z_m - elements_m) / SPEED_M_S
    half_m = z_m / f_number / 1.75 + 2 * 0.3e-3
    weights = (4 - 4 * abs(x_m - elements_m.real) / half_m).clip(0, 1)
    total = sum(
        weights[..., n] * np.interp(np.nanmin(paths_s + delays, -1) + paths_s[..., n], times_s, signal[:, n])
        for delays, signal in zip(delays_s, signals, strict=True)
        for n in range(len(elements_m))
    )
    return total / len(delays_s) * np.exp(-4j * np.pi * np.array(grid.rows_m)[:, None] / WAVELENGTH_M)


@settings(max_examples=8, phases=[Phase.generate])
@given(
    rows_m=st.sampled_from(
        [*(np.arange(7e-3, 14e-3, step) for step in (0.04e-3, 0.13e-3, 0.5e-3, 2.5e-3)), np.geomspace(14e-3, 7e-3, 70)]
    ),
    sampling=st.sampled_from([(4, False), (2.9, False), (9, False), (1.5, True), (4, True)]),
    start_s=st.sampled_from([0, -1.3e-6, 4.01e-6]),
    apertures=st.sampled_from([2, 3, 6]),
)
def test_the_compound_equals_its_definition_on_any_grid(tmp_path_factory, rows_m, sampling, start_s, apertures):
    grid = Grid.of(
        np.sort(np.r_[rows_m, 8.001e-3])[:: 1 if rows_m[0] < rows_m[1] else -1], np.linspace(-3e-3, 3e-3, 13)
    )
    delays_s = echoes.plane_delays_s(LINEAR, [-0.1, 0.02, 0.2])
    scan = echoes.plain_form(LINEAR, delays_s, 0.018, sampling[0] * CENTRE_HZ, start_s, sampling[1], pulse_s=NARROW_S)
    np.savez(path := tmp_path_factory.mktemp("scan") / "scan.npz", **scan, negate_q=False)
    iq, _ = image(path, grid=grid, f_number=1.2, sub_apertures=apertures)
    assert len(iq) == apertures and error_db(iq.mean(0), plain_sum(LINEAR, delays_s, grid, 1.2)) < -30


def test_band_pass_sampled_rf_gives_the_image_of_fully_sampled_rf(saved):
    scans = (
        echoes.plain_form(*SEQUENCES["one plane wave"], sampling_hz=rate * CENTRE_HZ, pulse_s=NARROW_S)
        for rate in (4, 4 / 3)
    )
    full, sparse = (image(saved(scan), grid=FINE)[0].mean(0) for scan in scans)
    assert error_db(sparse, full) < -17 and echoes.position_errors_m(sparse, FINE).max() < WAVELENGTH_M / 8


def test_pymust_gives_the_same_image_of_its_own_simulation(saved):
    pymust = pytest.importorskip("pymust")
    probe = pymust.getparam("L11-5v")
    probe.Nelements, probe.fs, probe.fnumber = 48, 4 * probe.fc, 1.5
    delays_s = pymust.txdelay(probe, 0.08)
    scene = echoes.speckle(count=60, width_m=0.008, depth_m=0.012)
    points_m = scene["points_m"][None] + 4e-3j
    rf = pymust.simus(points_m.real, points_m.imag, scene["strengths"][None], delays_s, copy.deepcopy(probe))[0]
    grid = Grid.of(np.arange(8e-3, 14e-3, 0.08e-3), np.arange(-3e-3, 3e-3, 0.1e-3))
    iq = pymust.rf2iq(rf, probe.fs, probe.fc, 110)
    theirs = (pymust.dasmtx(iq, *grid.positions_m(), delays_s, probe) @ iq.ravel("F")).reshape(-1, 60, order="F")
    facts = {"sampling_hz": probe.fs, "centre_hz": probe.fc, "pitch_m": probe.pitch, "sound_speed_m_s": 1540}
    ours = image(saved(facts, channels=rf, tx_delays_s=delays_s, start_time_s=0), grid=grid)[0].mean(0)
    ours = ours * np.exp(4j * np.pi * probe.fc / 1540 * np.array(grid.rows_m))[:, None]
    assert (np.vdot(theirs, ours) / np.linalg.norm(theirs) / np.linalg.norm(ours)).real > 0.96


def test_the_image_is_linear_and_ignores_an_adc_offset(saved, tissue):
    with open_channels(saved(tissue)) as frames:
        first = frames[0]
    second = Channels(echoes.tissue(seed=1)["channels"], first.beamforming)
    mixed = beamform(3e-7 * first - 5e-7 * second + 1e-6 * float(first.std())).iq
    assert error_db(mixed, 3e-7 * beamform(first).iq - 5e-7 * beamform(second).iq) < -80
    assert pickle.loads(pickle.dumps(first)).beamforming == first.beamforming


def test_the_speed_of_sound_moves_the_focus_and_not_the_transmit_delays(saved):
    path = saved(echoes.plain_form(*SEQUENCES["21 plane waves"]), sound_speed_m_s=1400)
    assert echoes.position_errors_m(image(path, grid=FINE)[0].mean(0), FINE).min() > WAVELENGTH_M
    assert (
        echoes.position_errors_m(image(path, grid=FINE, sound_speed_m_s=1540)[0].mean(0), FINE).max() < WAVELENGTH_M / 8
    )


def test_every_way_to_state_an_array_and_its_waves_gives_the_same_sequence(saved):
    def sequence(scan, **changes):
        with open_channels(saved(scan, **changes)) as frames:
            return frames.beamforming.sequence

    steered = echoes.plain_form(LINEAR, echoes.plane_delays_s(LINEAR, [-0.1, 0.2]))
    short = partial(sequence, element_x_m=None, element_z_m=None, tx_delays_s=None, pitch_m=0.3e-3)
    assert short(steered, angles_rad=[-0.1, 0.2]).difference_from(sequence(steered)) is None
    assert short(steered, angles_deg=np.degrees([-0.1, 0.2])).difference_from(sequence(steered)) is None
    assert "transmit delays" in short(steered, angles_rad=[0.2, -0.1]).difference_from(sequence(steered))
    curved = echoes.plain_form(*SEQUENCES["diverging, curved"])
    stated = short(curved, radius_m=0.02, sources_m=[[-2e-3, -0.02], [0, -0.02], [2e-3, -0.02]])
    assert stated.difference_from(sequence(curved)) is None
    assert msgspec.convert(msgspec.to_builtins(stated), type(stated)) == stated


@pytest.mark.parametrize("focus_m", [6e-3j, 3e-3 + 9e-3j])
def test_a_focused_scan_is_refused_by_name(saved, tissue, focus_m):
    delays_s = -echoes.diverging_delays_s(LINEAR, [focus_m] * 3)
    for changes in ({"tx_delays_s": delays_s}, {"tx_delays_s": None, "sources_m": [[focus_m.real, focus_m.imag]] * 3}):
        with pytest.raises(UsctError, match="focused line-by-line scans"):
            image(saved(tissue, **changes))


@pytest.mark.parametrize("angles_rad", [(0.0,), (-0.05, 0, 0.05)])
def test_a_wrong_sign_of_q_is_found_from_the_focus_and_reported(saved, angles_rad):
    scan = echoes.tissue(angles_rad, is_iq=True)
    with (
        open_channels(saved(scan)) as right,
        open_channels(saved(scan, "b.npz", channels=scan["channels"].conj())) as wrong,
    ):
        expected, got = beamform(right[0]), beamform(wrong[0])
    assert (expected.health.q_negated, got.health.q_negated) == (False, True)
    assert error_db(got.iq, expected.iq) < -100
    as_stated, grid = image(saved(scan, channels=scan["channels"].conj()), facts=Facts(negate_q=False))
    assert abs(as_stated.mean(0)).max() < 0.6 * abs(expected.iq.mean(0)).max()
    assert echoes.position_errors_m(got.iq.mean(0), grid, WIRES_M).max() < WAVELENGTH_M / 4


def test_the_phasor_is_the_complex_exponential():
    periods = np.linspace(-3, 3, 1001)
    cosine, sine = phasor(periods)
    np.testing.assert_allclose(cosine + 1j * sine, np.exp(2j * np.pi * periods), atol=2e-5)


@given(st.integers(2, 1024))
def test_groups_are_of_neighbours_and_nearly_equal(transmits):
    groups = transmit_groups(transmits, group_count(transmits))
    sizes = np.bincount(groups)
    assert 2 <= len(sizes) <= 8 and np.ptp(sizes) <= 1 and (np.diff(groups) >= 0).all()
