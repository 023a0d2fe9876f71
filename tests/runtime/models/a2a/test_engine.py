"""What a fitted denoiser does to frames whose answer is known."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import loadmat

from tests.support.iq_scenes import complex_noise, error_db, level_db, masks, scene
from usct_edge.runtime import FrameError, Limits, UsctError, load
from usct_edge.runtime.core.display import Display
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.writers.picture import LEFT, TOP

NOISY, CLEAN = scene(seed=1)
MASKS = masks(NOISY.shape[1:])
edge_only = pytest.mark.parametrize("denoiser_checkpoint", ["edge"], indirect=True)
pytestmark = edge_only


@pytest.fixture(scope="module")
def denoiser(denoiser_onnx):
    with load(denoiser_onnx, "cpu") as engine:
        yield engine


@pytest.mark.parametrize("apertures", [2, 3, 8])
def test_a_new_scene_loses_its_noise_and_keeps_its_tissue(denoiser, apertures):
    noisy, clean = scene(apertures, shape=(131, 117), seed=2)
    got, where = denoiser(noisy).iq, masks(noisy.shape[1:])
    assert got.dtype == np.complex64 and got.shape == noisy.shape
    assert error_db(got.mean(0), clean.mean(0)) < error_db(noisy.mean(0), clean.mean(0)) - 7
    assert all(error_db(got[n], clean[n]) < error_db(noisy[n], clean[n]) - 7 for n in range(apertures))
    assert abs(level_db(got.mean(0), clean.mean(0), where["bright"])) < 1
    assert abs(level_db(got.mean(0), clean.mean(0), where["faint"])) < 3
    assert level_db(got, noisy, where["empty"]) < -15


def test_a_clean_frame_passes_through_a_filter_fitted_to_a_noisy_one(denoiser):
    noisy, clean = scene(snr_db=45)
    assert error_db(denoiser(noisy).iq.mean(0), clean.mean(0)) < -20


@pytest.mark.parametrize("gain", [1e-25, 1e-9, 3e4j, 1e25])
def test_overall_gain_and_phase_pass_straight_through(denoiser, gain):
    got, expected = denoiser(NOISY.astype(complex) * gain), denoiser(NOISY)
    assert error_db(got.iq.astype(complex) / gain, expected.iq) < -90


def damaged(kind):
    turns, rows = np.arange(4)[:, None, None], np.arange(NOISY.shape[1])[:, None]
    factor = {
        "dead": turns != 1,
        "offsets": np.exp(1j * np.array([0, 0.5, -0.4, 0.6]))[turns],
        "motion": np.exp(0.6j * turns * np.sin(rows / 25)),
    }[kind]
    return (CLEAN * factor + NOISY - CLEAN) * (factor != 0), CLEAN * factor


@pytest.mark.parametrize("kind", ["dead", "offsets", "motion"])
def test_faults_erase_no_tissue_and_each_aperture_keeps_its_phase(denoiser, kind):
    noisy, clean = damaged(kind)
    result = denoiser(noisy)
    assert abs(level_db(result.iq.mean(0), clean.mean(0), MASKS["bright"])) < 1.5
    assert abs(level_db(result.iq.mean(0), clean.mean(0), MASKS["faint"])) < 3
    assert abs(np.angle((result.iq * clean.conj()).sum((1, 2)))).max() < 0.03
    assert result.health.dead_apertures == [1] * (kind == "dead") and result.iq[1].any() == (kind != "dead")


def test_one_dead_aperture_of_two_erases_no_tissue(denoiser):
    noisy, clean = scene(2, 10)
    noisy[0] = 0
    assert abs(level_db(denoiser(noisy).iq[1], clean[1], MASKS["bright"])) < 2


@pytest.mark.parametrize("carrier", [0.25, -0.4])
def test_an_axial_carrier_that_the_fit_never_saw_erases_no_tissue(denoiser, carrier):
    turn = np.exp(2j * np.pi * carrier * np.arange(NOISY.shape[1]))[:, None]
    got = denoiser(NOISY * turn).iq / turn
    assert abs(level_db(got.mean(0), CLEAN.mean(0), MASKS["bright"])) < 2


def test_zeros_outside_a_sector_stay_zero_and_its_edge_keeps_its_level(denoiser):
    z, x = np.indices(NOISY.shape[1:])
    inside = abs(x - 72) < 0.4 * z
    got = denoiser(NOISY * inside).iq
    assert not got[:, ~inside].any() and got[:, inside].all()
    assert abs(level_db(got.mean(0), CLEAN.mean(0), MASKS["bright"] & inside & (abs(x - 72) > 0.4 * z - 6))) < 2


@given(st.integers(2, 8), st.integers(1, 70), st.integers(1, 70))
def test_any_shape_works_and_bmode_is_the_compounds_envelope(denoiser, apertures, height, width):
    result = denoiser(complex_noise(np.random.default_rng(0), apertures, height, width))
    envelope = abs(result.iq.astype(complex).mean(0))
    np.testing.assert_allclose(result.bmode, (20 * np.log10(envelope / envelope.max())).clip(-60), atol=0.01)


def test_integers_pairs_and_strided_frames_give_the_same(denoiser):
    pairs = (np.stack([NOISY.real, NOISY.imag], 3) * 5).round().astype(np.int8)
    expected = denoiser(pairs @ [1, 1j]).iq
    for frame in (pairs, pairs.astype(">f2"), np.asfortranarray(pairs @ [1, 1j]).astype(">c8")):
        np.testing.assert_allclose(denoiser(frame).iq, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (abs(NOISY), "needs IQ"),
        (abs(NOISY).astype(complex), "phase never changes"),
        (NOISY.real * (1 + 1j), "phase never changes"),
        (abs(NOISY) + 1j * np.angle(NOISY), "never negative"),
        (NOISY + 32768 * (1 + 1j), "unsigned samples"),
        (NOISY[[0, 0, 0]] * np.array([1, 2, 1j])[:, None, None], "copies of one image"),
        (NOISY[0], "before they are summed"),
        (NOISY[:1], "already compounded"),
        (NOISY.transpose(1, 2, 0), "put the apertures first"),
        (NOISY[None], "one frame at a time"),
        (NOISY * 0, "all zeros"),
        (np.where(np.arange(144) == 7, np.nan, NOISY), "NaN or infinite"),
        (NOISY.astype(complex) * 1e60, "complex64's range"),
    ],
)
def test_what_is_not_sub_aperture_iq_is_refused_with_the_reason(denoiser, frame, reason):
    with pytest.raises(FrameError, match=reason):
        denoiser(frame)


def test_run_writes_every_format_and_rejects_only_the_bad_frame(cli, denoiser, denoiser_onnx, tmp_path):
    z_m, x_m = np.linspace(0.01, 0.04, 128), np.linspace(-0.03, 0.03, 144)
    np.savez(tmp_path / "cine.npz", iq=[NOISY, NOISY * 0, NOISY], z_m=z_m, x_m=x_m)
    run = "run", "--engine", denoiser_onnx, "--input", tmp_path / "cine.npz", "--output", tmp_path / "out"
    out = run[-1]
    cli(*run, "--format", "npy,png,npz,mat", "--dynamic-range", 40, status=1)
    lines = [json.loads(line) for line in (out / "frames.jsonl").read_text().splitlines()]
    assert [line["status"] for line in lines] == ["ok", "rejected", "ok"]
    expected, files = denoiser(NOISY), {name: out / file for name, file in lines[2]["files"].items()}
    np.testing.assert_allclose(np.load(files["npy"]), expected.iq, atol=1e-6)
    np.testing.assert_allclose(np.load(files["npz"])["bmode_db"], expected.bmode.clip(-40), atol=1e-4)
    np.testing.assert_allclose(loadmat(files["mat"])["iq"][..., 1], expected.iq[1], atol=1e-6)
    np.testing.assert_array_equal(loadmat(files["mat"])["x_m"][0], x_m)
    picture = np.array(Image.open(files["png"]).convert("L"))[TOP:, LEFT:]
    assert picture[140:180, 180:230].mean() > 150 and picture[200:250, 420:500].mean() < 50  # 60 x 30 mm, as 512 x 256
    assert "not 'P9'" in cli(*run, "--overwrite", "--probe", "P9", status=2).output
    assert (
        "npy, png, dicom, nifti, movie, npz, mat" in cli(*run, "--overwrite", "--format", "attention", status=2).output
    )


def test_overwriting_never_removes_the_input(cli, denoiser_onnx, tmp_path):
    np.save(tmp_path / "iq.npy", NOISY)
    run = "run", "--engine", denoiser_onnx, "--output", tmp_path / "out", "--overwrite", "--input"
    cli(*run, tmp_path / "iq.npy")
    assert "would replace" in cli(*run, tmp_path / "out/iq_000000.npy", status=2).output
    assert (tmp_path / "out/iq_000000.npy").exists()


def test_settings_of_the_other_model_are_refused(denoiser_onnx):
    for model, settings in ((denoiser_onnx, {"limits": Limits()}), ("mux", {"dynamic_range_db": 50})):
        with pytest.raises(UsctError, match="not a setting"):
            load(model, **settings)
    with pytest.raises(UsctError, match="Choose from 1 to 120"):
        load("a2a", dynamic_range_db=float("nan"))


def test_scan_conversion_puts_a_point_where_it_lies(denoiser_checkpoint):
    ranges, angles = np.linspace(0.02, 0.1, 200), np.linspace(0.6, -0.6, 91)
    bmode = np.full((200, 91), -50, np.float32)
    bmode[150, 20] = 0
    display = Display(Grid.of(ranges, angles, (0.002, -0.01)), bmode.shape)
    shown = display(bmode, -120)
    for axis, at, true_m in zip(
        (display.down, display.across),
        np.unravel_index(shown.argmax(), shown.shape),
        (ranges[150] * np.cos(angles[20]) - 0.01, ranges[150] * np.sin(angles[20]) + 0.002),
        strict=True,
    ):
        assert axis.start + (at + 0.5) * (axis.end - axis.start) / axis.pixels == pytest.approx(1e3 * true_m, abs=0.25)
    assert shown[0, 0] == -120 and shown[200, shown.shape[1] // 2] == pytest.approx(-50)
