"""The bundled model's uncertainty, the formats that carry it, and the regions that are measured with it."""

import json

import av
import nibabel
import numpy as np
import onnx
import pydicom
import pytest
from PIL import Image
from scipy.io import loadmat

from usct_edge.runtime import UsctError, load
from usct_edge.runtime.bundled import SAMPLE, model_path
from usct_edge.runtime.writers.picture import INK, LEFT, PAPER, TOP

Z_MM, X_MM = np.indices((401, 161)) * 0.375


@pytest.fixture(scope="module")
def result(engine, sample):
    return engine(sample[0])


def test_the_uncertainty_covers_the_truth_and_tells_sure_from_unsure(result, sample):
    soft = sample[1] < 1750
    error, width = abs(result.sos - sample[1])[soft], result.uncertainty_m_s[soft]
    assert 0.8 < (error <= width).mean() < 0.98
    assert error[width <= np.median(width)].mean() < 0.5 * error.mean()


def test_the_uncertainty_grows_with_failed_elements_and_with_noise(engine, sample, result):
    failed = sample[0].copy()
    failed[:, [0, 1, 3, 4, 6, 8]] = 0
    noisy = sample[0] + 0.1 * sample[0].std() * np.random.default_rng(0).standard_normal(failed.shape, np.float32)
    for frame in (failed, noisy):
        assert np.median(engine(frame).uncertainty_m_s / result.uncertainty_m_s) > 1.05


def test_every_format_can_carry_it(cli, result, tmp_path):
    names = [f"{name}-uncertainty" for name in ("npy", "png", "dicom", "nifti", "movie")]
    cli(
        "run",
        "--engine",
        "mux",
        "--input",
        SAMPLE,
        "--output",
        tmp_path,
        "--format",
        ",".join([*names, "npz,mat,dicom"]),
    )
    stem = tmp_path / "sample_000000"
    dicom, of_map = (pydicom.dcmread(f"{stem}{ending}") for ending in (".uncertainty.dcm", ".dcm"))
    for got in (
        np.load(f"{stem}.uncertainty.npy"),
        np.load(f"{stem}.npz")["uncertainty_m_s"],
        loadmat(f"{stem}.mat")["uncertainty_m_s"],
        nibabel.load(f"{stem}.uncertainty.nii").get_fdata()[..., 0].T,
        dicom.pixel_array * float(dicom.RescaleSlope) + float(dicom.RescaleIntercept),
    ):
        np.testing.assert_allclose(got, result.uncertainty_m_s, rtol=1e-3, atol=0.06)
    assert dicom.StudyInstanceUID == of_map.StudyInstanceUID and dicom.SeriesInstanceUID != of_map.SeriesInstanceUID
    shades = np.asarray(Image.open(f"{stem}.uncertainty.png"))[TOP : TOP + 802 : 2, LEFT : LEFT + 322 : 2]
    np.testing.assert_allclose(shades, (result.uncertainty_m_s * 2.53).clip(max=253), atol=1.1)
    with av.open(f"{stem}.uncertainty.mp4") as movie:
        assert len(list(movie.decode())) == 1


def test_a_picture_is_hatched_where_the_map_is_a_guess_and_takes_a_colour_range(cli, result, tmp_path):
    cli("run", "--engine", "mux", "--input", SAMPLE, "--output", tmp_path, "--colour-range", "1400,1653")
    shades = np.asarray(Image.open(tmp_path / "sample_000000.png"))[TOP : TOP + 802, LEFT : LEFT + 322]
    sos, width = (values.repeat(2, 0).repeat(2, 1) for values in (result.sos, result.uncertainty_m_s))
    hatched = np.isin(shades, (INK, PAPER))
    assert not hatched[width < 39.9].any() and 0.1 < hatched[width > 40.1].mean() < 0.2
    np.testing.assert_allclose(shades[~hatched], (sos - 1400).clip(0, 253)[~hatched], atol=1.1)
    for wrong in ("1600,1500", "1.4,1.7", "warm"):
        cli("run", "--engine", "mux", "--input", SAMPLE, "--output", tmp_path / "x", "--colour-range", wrong, status=2)


def test_regions_are_measured_from_discs_and_masks(cli, result, tmp_path):
    masks = {"Lesion 1": np.hypot(Z_MM - 20, X_MM - 35.5) <= 4, "deep": Z_MM > 100}
    np.savez(tmp_path / "masks.npz", roi_deep=255 * masks["deep"].astype("u1"))
    command = "run", "--engine", "mux", "--input", SAMPLE, "--output", tmp_path / "out", "--overwrite"
    printed = cli(*command, "--regions", tmp_path / "masks.npz", "--disc", "Lesion 1 = 35.5, 20, 4").stdout
    logged = json.loads((tmp_path / "out/frames.jsonl").read_text())["regions"]
    for name, mask in masks.items():
        speeds, widths = result.sos[mask].astype(float), result.uncertainty_m_s[mask]
        expected = speeds.mean(), speeds.std(), widths.mean(), mask.sum() * 0.375**2
        assert list(logged[name].values()) == pytest.approx(expected, abs=0.1) and f"{name} in frame 0: " in printed
    assert result.disc(35.5, 20, 4) == result.region(masks["Lesion 1"])
    assert "holds no pixel" in cli(*command, "--disc", "far=500,20,4", status=2).output
    assert "pass them to usct-edge eval" in cli("run", "--engine", "a2a", "--disc", "a=1,1,1", status=2).output
    with pytest.raises(UsctError, match="mask of the map's shape"):
        result.region(masks["deep"].T)


def test_a_model_with_no_uncertainty_serves_its_maps_and_refuses_to_write_one(cli, result, sample, tmp_path):
    model = onnx.load(model_path("mux", ".onnx"))
    model.graph.output.remove(next(output for output in model.graph.output if output.name == "uncertainty_m_s"))
    manifest = json.loads(model.metadata_props[0].value)
    del manifest["self_test"]["uncertainty_m_s"]
    model.metadata_props[0].value = json.dumps(manifest)
    onnx.save(model, earlier := tmp_path / "earlier.onnx")
    got = load(earlier, "cpu")(sample[0])
    assert got.uncertainty_m_s is None and got.disc(30, 30, 5).uncertainty_m_s is None
    np.testing.assert_allclose(got.sos, result.sos, atol=0.05)
    command = "run", "--engine", earlier, "--input", SAMPLE, "--output", tmp_path / "out", "--format"
    assert "--continue-from" in cli(*command, "npy-uncertainty", status=2).output and not (tmp_path / "out").exists()
    cli(*command, "png,npz")
