"""Each scanner's format gives the image that the same scan gives in the plain form."""

import numpy as np
import pytest

from tests.support import channel_files as files
from tests.support import echoes
from tests.support.channel_files import Scan
from usct_edge.runtime.channels.facts import Facts
from usct_edge.runtime.channels.files import ChannelFrames, open_channels
from usct_edge.runtime.channels.imaging import beamform
from usct_edge.runtime.channels.options import ChannelOptions
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.frames import open_scan
from usct_edge.runtime.readers.arrays import open_arrays

GRID = Grid.of(np.arange(6.5e-3, 14.5e-3, 0.1e-3), np.arange(-3.6e-3, 3.1e-3, 0.15e-3))
WRITERS = {"verasonics": files.save_verasonics, "uff": files.save_uff, "zea": files.save_zea}
CURVED_M = echoes.array_m(radius_m=0.02)
SINGLES = [5, 15, 24]
SCANS = {
    "plane": Scan(),
    "one wave": Scan(angles_rad=np.array([0.1])),
    "curved": Scan(CURVED_M),
    "reversed": Scan(echoes.array_m()[::-1]),
    "diverging": Scan(sources_m=np.array([-3e-3 - 8e-3j, 2e-3 - 6e-3j])),
    "single elements": Scan(sources_m=echoes.array_m()[SINGLES], fires=np.eye(32, dtype=bool)[SINGLES]),
    "curved single elements": Scan(CURVED_M, CURVED_M[SINGLES], np.eye(32, dtype=bool)[SINGLES]),
    "half apertures": Scan(fires=np.arange(32) // 16 == np.array([[0], [1], [0]])),
}
PLANE = SCANS["plane"]
OTHERS = list(SCANS)[1:]
# A scanner filters the echoes to the band that a sampling mode holds. This pulse fits the narrowest.
NARROW = SCANS["narrow"] = Scan(pulse_s=2.5 / echoes.CENTRE_HZ)


def image(path, key=None, **facts):
    """The compound of a file's first frame, whose wires must lie within a quarter of a wavelength of their places."""
    with open_channels(path, key, options=ChannelOptions(Facts(**facts), GRID)) as frames:
        compound = beamform(frames[0]).iq.mean(0)
    assert echoes.position_errors_m(compound, GRID).max() < echoes.WAVELENGTH_M / 4
    return compound / np.linalg.norm(compound)


def refusal(path, key=None):
    with pytest.raises(UsctError) as caught, open_channels(path, key) as frames:
        frames[-1]
    return str(caught.value)


@pytest.fixture(scope="module")
def assert_same(tmp_path_factory):
    """Assert that a file gives the plain form's image, in amplitude and in phase."""
    references = {}

    def check(path, name="plane", tolerance=0.03, key=None, **facts):
        if name not in references:
            references[name] = image(files.save_plain(tmp_path_factory.mktemp("plain"), SCANS[name]))
        assert np.linalg.norm(image(path, key, **facts) - references[name]) < tolerance

    return check


@pytest.mark.parametrize("is_iq", [False, True])
@pytest.mark.parametrize("form", ["plain", *WRITERS, "picmus"])
def test_every_form_gives_the_same_image(tmp_path, assert_same, form, is_iq):
    path = getattr(files, f"save_{form}")(tmp_path, PLANE, is_iq)
    facts = {"centre_hz": echoes.CENTRE_HZ} if (form, is_iq) == ("picmus", False) else {}
    # Pairs at one for each period alias the edges of this pulse's band.
    assert_same(path, tolerance=0.2 if (form, is_iq) == ("verasonics", True) else 0.03, **facts)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("form", WRITERS)
def test_other_probes_and_waves_give_the_same_image(tmp_path, assert_same, form, name):
    options = {"has_apodization": True} if (form, name) == ("uff", "half apertures") else {}
    assert_same(WRITERS[form](tmp_path, SCANS[name], **options), name)


@pytest.mark.parametrize("form", [*WRITERS, "picmus"])
def test_a_file_with_no_beamformed_iq_is_opened_as_channel_data(tmp_path, form):
    with open_scan(getattr(files, f"save_{form}")(tmp_path, PLANE, True)) as frames:
        assert isinstance(frames, ChannelFrames) and len(frames) == 1


@pytest.mark.parametrize("form", WRITERS)
def test_focused_scans_are_refused(tmp_path, form):
    path = WRITERS[form](tmp_path, Scan(sources_m=np.array([-1e-3 + 8e-3j, 1e-3 + 8e-3j])))
    assert "focused line-by-line scans are not beamformed" in refusal(path)


@pytest.mark.parametrize("is_iq", [False, True])
@pytest.mark.parametrize("name", ["plane", "curved single elements"])
def test_a_file_from_pyuff_gives_the_same_image(tmp_path, assert_same, name, is_iq):
    uff, scan = pytest.importorskip("pyuff_ustb"), SCANS[name]
    data, sampling_hz, waves = files.uff_waves(scan, is_iq)
    if name == "plane":
        probe, wavefront = uff.LinearArray(N=32, pitch=0.3e-3), uff.Wavefront.plane
    else:
        probe, wavefront = uff.CurvilinearArray(N=32, pitch=0.3e-3, radius=0.02), uff.Wavefront.spherical
    sequence = [
        uff.Wave(
            wavefront=wavefront,
            source=uff.Point(distance=distance_m, azimuth=azimuth_rad, elevation=0.0),
            delay=delay_s,
            sound_speed=echoes.SPEED_M_S,
        )
        for distance_m, azimuth_rad, delay_s in waves
    ]
    uff.ChannelData(
        data=np.stack([data, 0 * data]).T,
        probe=probe,
        sequence=sequence,
        pulse=uff.Pulse(center_frequency=echoes.CENTRE_HZ),
        sampling_frequency=sampling_hz,
        initial_time=files.START_S,
        sound_speed=echoes.SPEED_M_S,
        modulation_frequency=echoes.CENTRE_HZ * is_iq,
    ).write(str(tmp_path / "pyuff.uff"), "scan", ignore_missing_compulsory_fields=True)
    assert_same(tmp_path / "pyuff.uff", name)


def test_a_uff_window_can_select_the_one_element_that_fires(tmp_path):
    window = {"window": 7, "origin/distance": abs(PLANE.elements_m[5]), "origin/azimuth": -np.pi / 2}
    changes = {f"sequence/apodization/{name}": value for name, value in window.items()}
    with open_channels(files.save_uff(tmp_path, SCANS["one wave"], changes=changes)) as frames:
        assert np.flatnonzero(~np.isnan(frames.beamforming.sequence.delays_s)).tolist() == [5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"changes": {"sequence/sequence_0002/wavefront": 2}}, "photoacoustic"),
        ({"changes": {"sequence/sequence_0002/source/elevation": 0.1}}, "steered in elevation"),
        ({"changes": {"probe/geometry": np.mgrid[:8, :4, :1].reshape(3, 32) * 3e-4}}, "matrix array"),
        (
            {"changes": {"probe/geometry": np.sin(np.arange(32) * np.pi / 16 + [[0], [0], [1.5]]) * [[1], [0], [1]]}},
            "ring",
        ),
        ({"without": ["sequence_0003"]}, "has 2 waves, but its data has 3"),
        ({"without": ["pulse"]}, "lacks: centre_hz. The file has no channel_data/pulse/center_frequency."),
    ],
)
def test_uff_refusals(tmp_path, options, message):
    assert message in refusal(files.save_uff(tmp_path, PLANE, **options))


def test_stated_angles_suit_the_start_times_of_a_file_on_uffs_clock(tmp_path, assert_same):
    assert_same(files.save_picmus(tmp_path, PLANE, True), angles_rad=files.ANGLES_RAD.tolist())


def test_picmus_rf_has_a_centre_frequency_only_from_the_challenges_probe(tmp_path):
    assert "lacks: centre_hz" in refusal(files.save_picmus(tmp_path, PLANE))
    scan = Scan(echoes.array_m(128), angles_rad=np.zeros(1))
    with open_channels(files.save_picmus(tmp_path, scan, sampling_frequency=[20.832e6])) as frames:
        assert frames.beamforming.sequence.centre_hz == pytest.approx(5.208e6)


def test_picmus_images_are_not_recordings(tmp_path):
    path = files.save_picmus(tmp_path, PLANE, without=["probe_geometry", "angles", "initial_time"])
    assert "no channel data" in refusal(path)


@pytest.mark.parametrize("is_iq", [False, True])
def test_older_zea_files_give_the_same_image(tmp_path, assert_same, is_iq):
    assert_same(files.save_zea(tmp_path, PLANE, is_iq, is_older=True))


def test_zeas_stated_peak_time_is_used(tmp_path, assert_same):
    assert_same(files.save_zea(tmp_path, PLANE, without=["waveforms"], changes={"t_peak": [files.PEAK_S] * 3}))


def test_zeas_receive_apertures_put_each_channel_at_its_element(tmp_path):
    receivers = np.arange(24)[::-1] + np.array([[0], [3], [6]])
    with open_channels(files.save_zea(tmp_path, PLANE, receivers=receivers)) as frames:
        is_received = (np.arange(32) == receivers[..., None]).any(1)[:, None]
        np.testing.assert_array_equal(np.asarray(frames[0]), files.zea_fields(PLANE)[0][0, ..., 0] * is_received)
        assert frames.beamforming.sequence.unused_elements == (30, 31)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"without": ["t0_delays"]}, "lacks: angles_rad or tx_delays_s. The file has no tracks/track_0/scan/t0_delays"),
        ({"changes": {"demodulation_frequency": [4e6, 5e6, 6e6]}}, "all transmits must share one"),
        ({"changes": {"tx_apodizations": np.tile([1, -1], (3, 16))}}, "opposite polarities"),
        ({"changes": {"t0_delays": np.zeros((32, 3))}}, "has the shape (32, 3)"),
        ({"receivers": np.tile(np.arange(16), (3, 1)), "without": ["rx_aperture"]}, "no rx_aperture_indices"),
    ],
)
def test_zea_refusals(tmp_path, options, message):
    assert message in refusal(files.save_zea(tmp_path, PLANE, **options))


@pytest.mark.parametrize("mode", files.MODES)
def test_verasonics_sampling_modes(tmp_path, assert_same, mode):
    assert_same(files.save_workspace(tmp_path, files.workspace(NARROW, mode)), "narrow")


@pytest.mark.parametrize(("mode", "periods"), [("BS100BW", 1), ("BS50BW", 2)])
def test_a_pair_of_samples_gives_i_and_q_at_one_time(tmp_path, mode, periods):
    with open_channels(files.save_workspace(tmp_path, files.workspace(NARROW, mode))) as frames:
        samples = np.asarray(frames[0]) / files.COUNTS
    times_s = np.arange(samples.shape[1]) * periods / echoes.CENTRE_HZ
    expected = NARROW.analytic(files.START_S - files.PEAK_S - 2 * files.LENS_S + times_s)
    assert np.linalg.norm(samples - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("mode", ["NS200BW", "BS100BW", "BS67BW"])
def test_an_older_workspace_names_no_mode_unit_or_rate(tmp_path, assert_same, mode):
    variables = files.workspace(NARROW, mode, "wavelengths")
    del variables["Trans"]["units"]
    for receive in variables["Receive"]:
        del receive["sampleMode"], receive["decimSampleRate"], receive["quadDecim"]
    assert_same(files.save_workspace(tmp_path, variables, "6"), "narrow")


@pytest.mark.parametrize("units", ["mm", "wavelengths"])
def test_wavelengths_are_those_of_the_probes_frequency(tmp_path, assert_same, units):
    variables = files.workspace(PLANE, units=units, probe_hz=4.3e6)
    variables["Trans"]["ConnectorES"] = variables["Trans"].pop("Connector")
    assert_same(files.save_workspace(tmp_path, variables))


@pytest.mark.parametrize("version", ["7", "7.3"])
def test_overlapping_multiplexer_apertures_merge_into_one_transmit(tmp_path, assert_same, version):
    variables = files.workspace(PLANE, apertures=(0, 12))
    variables["Event"][-1]["rcv"] = np.empty(0)
    assert_same(path := files.save_workspace(tmp_path, variables, version))
    with open_channels(path) as frames:
        assert frames[0].shape == (3, 400, 32)


def test_a_transmit_aperture_places_its_delays(tmp_path):
    variables = files.workspace(SCANS["one wave"], apertures=(0, 12))
    tx = variables["TX"][0]
    tx |= {"aperture": 6, "Delay": tx["Delay"][5:25], "Apod": np.ones(20)}
    with open_channels(files.save_workspace(tmp_path, variables, "7.3")) as frames:
        expected_s = np.where(abs(np.arange(32) - 14.5) < 10, SCANS["one wave"].delays_s, np.nan)
        np.testing.assert_allclose(frames.beamforming.sequence.delays_s, expected_s)


def test_elements_that_receive_apod_turns_off_are_unused(tmp_path):
    variables = files.workspace(PLANE)
    for receive in variables["Receive"]:
        receive["Apod"][:2] = 0
    with open_channels(files.save_workspace(tmp_path, variables)) as frames:
        assert frames.beamforming.sequence.unused_elements == (0, 1) and not frames[0][..., :2].any()


def levels(path, key=None):
    """Each frame's amplitude, relative to the first."""
    with open_channels(path, key) as frames:
        norms = np.array([np.linalg.norm(frames[index]) for index in range(len(frames))])
    return pytest.approx((norms / norms[0]).tolist(), 0.01)


@pytest.mark.parametrize(
    ("gains", "last", "expected"),
    [((3, 4, 1, 2), 2, [1, 2, 3, 4]), ((1, 2, 0, 0), 2, [1, 2]), ((1, 2, 3, 0), None, [1, 2, 3])],
)
def test_frames_leave_the_ring_in_order_of_acquisition(tmp_path, gains, last, expected):
    variables = files.workspace(SCANS["one wave"], gains=gains)
    variables["Resource"]["RcvBuffer"] = {"lastFrame": last} if last else {"numFrames": len(gains)}
    assert expected == levels(files.save_workspace(tmp_path, variables))


def test_each_repeat_in_a_superframe_is_a_frame(tmp_path):
    variables = files.workspace(PLANE, gains=(1, 3), repeats=2)
    assert levels(files.save_workspace(tmp_path, variables)) == [1, 0.5, 3, 1.5]


def test_each_buffer_is_a_recording(tmp_path, assert_same):
    variables, other = files.workspace(PLANE), files.workspace(PLANE, "custom", gains=(2, 1))
    variables["RcvData"] += other["RcvData"]
    variables["Receive"] += [receive | {"bufnum": 2} for receive in other["Receive"]]
    variables["Event"] += [event | {"rcv": event["rcv"] + 3} for event in other["Event"] if event["rcv"]]
    variables["Resource"]["RcvBuffer"].append({"lastFrame": 1})
    path = files.save_workspace(tmp_path, {"saved": variables})
    assert "one of: saved.RcvData{1}, saved.RcvData{2}" in refusal(path)
    assert_same(path, key="saved.RcvData{2}")
    assert levels(path, "saved.RcvData{2}") == [1, 2]


def accumulating(variables, tx):
    variables["Receive"].append(variables["Receive"][0] | {"mode": 1})
    variables["Event"].append({"info": "Accumulate", "tx": tx, "rcv": len(variables["Receive"])})


def test_accumulated_firings_are_one_transmit(tmp_path, assert_same):
    accumulating(variables := files.workspace(PLANE), 1)
    assert_same(files.save_workspace(tmp_path, variables))


def test_events_tie_receives_to_transmits_in_any_order(tmp_path, assert_same):
    variables = files.workspace(PLANE)
    variables["TX"].reverse()
    variables["Event"] = [event | {"tx": 4 - event["tx"]} for event in variables["Event"][2::-1]]
    assert_same(files.save_workspace(tmp_path, variables))


def test_acquisitions_of_another_kind_are_left_out_with_a_warning(tmp_path, caplog):
    variables = files.workspace(PLANE)
    variables["Receive"][2] |= {"sampleMode": "BS100BW"}
    with open_channels(files.save_workspace(tmp_path, variables)) as frames:
        np.testing.assert_allclose(frames.beamforming.sequence.delays_s, PLANE.delays_s[:2])
    assert "left out" in caplog.text


def test_stated_facts_replace_the_variables_that_a_workspace_lacks(tmp_path, assert_same):
    variables = files.workspace(PLANE)
    del variables["TX"], variables["TW"], variables["Event"]
    message = refusal(path := files.save_workspace(tmp_path, variables))
    assert "lacks: start_time_s, angles_rad or tx_delays_s. The workspace has no TX, Event or TW.peak." in message
    assert "3 transmits" in message and "start_time_s is 4.13e-06, less" in message
    start_s = files.START_S - files.PEAK_S - 2 * files.LENS_S
    assert_same(path, angles_rad=files.ANGLES_RAD.tolist(), start_time_s=start_s)


def as_matrix_without_tx(variables):
    variables["Trans"]["ElementPos"][::2, 1] = 0.3
    del variables["TX"]


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, as_matrix_without_tx, "a matrix array, with 32 elements"),
        ({}, as_matrix_without_tx, "it also has no TX"),
        ({}, lambda v: v.pop("Receive"), "it has no Receive"),
        ({}, lambda v: v.pop("Trans"), "no Trans"),
        ({}, lambda v: v["Resource"].pop("Parameters"), "has no Resource.Parameters.speedOfSound"),
        ({}, lambda v: [each.pop("startSample") for each in v["Receive"]], "after VSX has run"),
        ({}, lambda v: v["Receive"][0].update(sampleMode="BS25BW"), "the sampleMode 'BS25BW'"),
        ({}, lambda v: v["Event"][0].update(tx=9), "uses TX(9)"),
        ({}, lambda v: v["TX"][0].update(Delay=np.zeros(7)), "TX(1).Delay has 7 values"),
        ({}, lambda v: v.update(RcvData=(v["RcvData"][0][:500],)), "1,200 rows"),
        ({}, lambda v: accumulating(v, 2), "accumulates or overwrites different transmits"),
        ({"gains": (1, 1)}, lambda v: v["Event"][4].update(tx=2), "frame 2 of RcvData has another pulse sequence"),
        ({"mode": "NS200BWI"}, lambda v: v["Event"][0].update(tx=2), "half the ADC's sampling period"),
        ({"apertures": (12, 0)}, lambda v: v["Trans"].pop("HVMux"), "no Trans.HVMux"),
    ],
)
def test_verasonics_refusals(tmp_path, options, change, message):
    change(variables := files.workspace(PLANE, **options))
    assert message in refusal(files.save_workspace(tmp_path, variables))


@pytest.mark.parametrize("version", ["7", "7.3"])
def test_the_sequence_is_listed_only_on_request(tmp_path, version):
    path = files.save_workspace(tmp_path, files.workspace(SCANS["one wave"]), version)
    with open_arrays(path) as without, open_arrays(path, with_sequence=True) as arrays:
        assert arrays.keys() - without.keys() == {"RcvData{1}", "Receive", "Event", "TX"}
