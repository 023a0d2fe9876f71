"""Channel data through `beamform`, `run`, standard input and the service."""

import io
import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from tests.support import echoes
from tests.support.iq_scenes import error_db
from tests.support.service import COMMAND, Service
from usct_edge.runtime import FrameError, load, open_channels, open_iq


@pytest.fixture
def beamformed(cli, tmp_path):
    def run(path, *options):
        cli("beamform", "--input", path, "--output", tmp_path / "iq.npz", "--overwrite", *options)
        return dict(np.load(tmp_path / "iq.npz"))

    return run


def lines(folder):
    return [json.loads(line) for line in (folder / "frames.jsonl").read_text().splitlines()]


def test_run_gives_the_result_of_the_iq_that_beamform_saves(cli, saved, tissue, beamformed, tmp_path):
    cine = np.stack([tissue["channels"], echoes.tissue(seed=1)["channels"]])
    cine[1, ..., 7] = 0
    iq = beamformed(path := saved(tissue, channels=cine))
    for name, source in (("channels", path), ("iq", tmp_path / "iq.npz")):
        cli("run", "--engine", "a2a", "--input", source, "--output", tmp_path / name, "--format", "npz,png")
    assert iq["iq"].shape[:2] == (2, 3)
    assert [line["health"]["dead_channels"] for line in lines(tmp_path / "channels")] == [[], [7]]
    assert [line["health"]["verdict"] for line in lines(tmp_path / "channels")] == ["ok", "degraded"]
    direct, staged = (np.load(max((tmp_path / name).glob("*.npz"))) for name in ("channels", "iq"))
    for name in ("iq", "z_m", "x_m"):
        np.testing.assert_array_equal(direct[name], staged[name])


def test_every_container_and_axis_order_gives_the_same_iq(saved, tissue, beamformed, tmp_path):
    expected = beamformed(saved(tissue))["iq"]
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_group("scan").update(tissue)
    savemat(tmp_path / "scan.mat", tissue | {"channels": tissue["channels"].transpose(1, 2, 0)})
    np.save(tmp_path / "bare.npy", tissue["channels"])
    (tmp_path / "probe.toml").write_bytes(
        b"\xef\xbb\xbfsampling_hz = 20e6\r\ncentre_hz = 5_000_000\r\nsound_speed_m_s = 1540\r\npitch_m = 0.0003\r\n"
        b"start_time_s = 0\r\nangles_rad = [-0.05, 0, 0.05]\r\n"
    )
    for name, *options in (
        ["scan.h5"],
        ["scan.mat", "--axes", "sample,element,transmit,frame"],
        ["bare.npy", "--sequence", tmp_path / "probe.toml"],
    ):
        assert error_db(beamformed(tmp_path / name, *options)["iq"], expected) < -70


def test_the_grid_is_the_options_or_else_the_files(saved, tissue, beamformed):
    path = saved(tissue, range_m=np.linspace(5e-3, 9e-3, 20), angle_rad=np.linspace(-0.2, 0.2, 11))
    assert beamformed(path)["iq"].shape == (1, 3, 20, 11)
    chosen = beamformed(path, "--grid", "5:9:0.1, -2:2:0.25", "--sub-apertures", 6)
    assert chosen["iq"].shape == (1, 6, 41, 17) and chosen["x_m"][[0, -1]] == pytest.approx([-2e-3, 2e-3])
    assert beamformed(path, "--sector", "5:9:1,-30:30:30")["angle_rad"] == pytest.approx(np.radians([-30, 0, 30]))


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"centre_hz": None, "tx_delays_s": None}, (), "lacks: centre_hz, angles_rad or tx_delays_s"),
        ({"sampling_hz": 20}, (), "sampling_hz has the value 20"),
        ({"tx_delays_s": None, "angles_rad": [-1, 0, 1]}, (), "angles_rad has the value -1"),
        ({"tx_delays_s": None, "angles_rad": [0, 0.1]}, (), "one for each transmit"),
        ({"sampling_hz": 10e6}, (), "cannot hold a band around 5 MHz"),
        ({"demodulation_hz": 5e6}, (), "it is real, but demodulation_hz"),
        ({"z_m": np.linspace(5, 9, 20), "x_m": np.linspace(-2, 2, 9)}, (), "not in the unit"),
        ({}, ("--grid", "50:90:1,-2:2:1"), "no pixel of the grid lies there"),
        ({}, ("--grid", "1:60:0.001,-30:30:0.001"), "where the limit is"),
        ({}, ("--grid", "5,9"), "first:last:step"),
        ({}, ("--sub-apertures", 5), "choose from [2, 3, 6]"),
        ({"channels": None}, (), "no channel data"),
    ],
)
def test_what_is_missing_or_wrong_is_named(cli, saved, tissue, tmp_path, changes, options, words):
    refused = cli("beamform", "--input", saved(tissue, **changes), "--output", tmp_path / "iq.npz", *options, status=2)
    assert words in refused.stderr and not (tmp_path / "iq.npz").exists()


def test_a_damaged_frame_keeps_its_place_and_is_reported(cli, saved, tissue, tmp_path):
    path = saved(tissue, channels=np.stack([np.nan * tissue["channels"], tissue["channels"]]))
    report = json.loads(cli("beamform", "--input", path, "--output", tmp_path / "iq.npz", "--json", status=1).stdout)
    assert [(each["index"], each["fault"]) for each in report["rejected"]] == [(0, "not-finite")]
    with open_iq(tmp_path / "iq.npz") as frames:
        assert not frames[0].any() and frames[1].any()
    assert "would be lost" in cli("beamform", "--input", path, "--output", path, "--overwrite", status=2).stderr


def test_bare_frames_by_pipe_and_http_are_like_the_sample_scan(saved, tissue, tmp_path):
    path, other = saved(tissue), echoes.tissue(seed=1)["channels"]
    with load("a2a", "cpu") as engine, open_channels(saved(tissue, "other.npz", channels=other)) as frames:
        expected = engine(frames[0])
    np.save(stream := io.BytesIO(), np.stack([other, other]))
    run = *COMMAND, "run", "--engine", "a2a", "--input", "-", "--output", tmp_path / "piped", "--channels-like", path
    subprocess.run(run, input=stream.getvalue(), check=True)
    assert error_db(np.load(tmp_path / "piped" / lines(tmp_path / "piped")[1]["files"]["npy"]), expected.iq) < -80
    with Service(tmp_path, "a2a", "--channels-like", path) as service:
        assert error_db(service.client(other, "P")[0], expected.iq) < -80
        assert error_db(service.client.recent("P")[0], expected.beamformed) < -80
        with pytest.raises(FrameError, match=r"RF of \(3, \d+, 32\)"):
            service.client(other[:2])


def test_a_stated_sign_of_q_that_is_not_the_samples_is_refused(cli, saved):
    scan = echoes.tissue(is_iq=True)
    sample, other = saved(scan, channels=scan["channels"].conj()), saved(scan, "other.npz", negate_q=False)
    assert "sign of Q" in cli("run", "--engine", "a2a", "--input", other, "--channels-like", sample, status=2).stderr


def test_a_sequence_in_another_encoding_is_refused_with_the_remedy(cli, saved, tissue, tmp_path):
    (tmp_path / "probe.toml").write_text("pitch_m = 3e-4", "utf-16")
    options = "--output", tmp_path / "iq.npz", "--sequence", tmp_path / "probe.toml"
    assert "not in UTF-8" in cli("beamform", "--input", saved(tissue), *options, status=2).stderr


def test_a_read_only_install_can_still_load_the_beamformer():
    script = (
        "from numba.core import caching; caching.CacheImpl._locator_classes.clear(); "
        "from usct_edge.runtime.channels import kernels"
    )
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert stderr.count("NUMBA_CACHE_DIR") == 1


def test_the_options_for_channels_are_refused_where_they_cannot_apply(cli, saved, tissue, tmp_path):
    path = saved(tissue)
    assert "no beamformer" in cli("run", "--engine", "mux", "--input", path, "--f-number", 2, status=2).stderr
    assert "--channels-like" in cli("run", "--engine", "a2a", "--f-number", 2, status=2).stderr
    slower = saved(tissue, "slower.npz", sampling_hz=19e6)
    assert (
        "its sampling_hz" in cli("run", "--engine", "a2a", "--input", slower, "--channels-like", path, status=2).stderr
    )
