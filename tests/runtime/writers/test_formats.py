"""Results as viewers read them: by a validator, and by readers that had no part in writing them."""

import json
import subprocess

import av
import numpy as np
import pydicom
import pyigtl
import pytest
import SimpleITK
from PIL import Image
from scipy.io import loadmat

from tests.support.iq_scenes import scene
from tests.support.service import Service
from usct_edge.runtime import load
from usct_edge.runtime.bundled import SAMPLE

FRAMES = np.stack([scene(shape=(61, 45), seed=seed)[0] for seed in range(4)])
Z_M, X_M = 0.01 + 0.1e-3 * np.arange(61), -0.006 + 0.3e-3 * np.arange(45)


@pytest.fixture(scope="module")
def bmodes():
    with load("a2a", "cpu") as engine:
        return np.stack([engine(frame).bmode for frame in FRAMES])


@pytest.fixture
def run(cli, tmp_path):
    def call(formats, *options, iq=FRAMES, status=0, **grid):
        np.savez(tmp_path / "scan.npz", iq=iq, **grid)
        source = "--engine", "a2a", "--input", tmp_path / "scan.npz", "--output", tmp_path / "out"
        cli("run", *source, "--format", formats, "--reference", "peak", *options, status=status)
        return tmp_path / "out"

    return call


@pytest.fixture
def valid(tool):
    def check(path):
        report = subprocess.run([tool("dciodvfy"), path], capture_output=True, text=True, errors="replace").stderr
        assert "Error" not in report and "Image" in report, report
        dataset = pydicom.dcmread(path)
        assert dataset.PatientID.startswith("UNIDENTIFIED-") and not dataset.PatientName
        return dataset

    return check


def read(path):
    image = SimpleITK.ReadImage(path)
    return SimpleITK.GetArrayFromImage(image), image


def test_bmode_has_its_true_spacing_even_with_oblong_pixels(run, valid, bmodes):
    out = run("dicom,nifti", "--probe", "P4\\2 <é>", z_m=Z_M, x_m=X_M)
    grey, image = read(out / "scan_000001.dcm")
    np.testing.assert_allclose(image.GetSpacing()[:2], (0.3, 0.1))
    np.testing.assert_allclose(grey[0], (bmodes[1] + 60) / 60 * 255, atol=0.51)
    dataset, other = valid(out / "scan_000001.dcm"), pydicom.dcmread(out / "scan_000002.dcm")
    (region,) = dataset.SequenceOfUltrasoundRegions
    np.testing.assert_allclose((region.PhysicalDeltaX, region.PhysicalDeltaY), (0.03, 0.01))
    assert dataset.SeriesInstanceUID == other.SeriesInstanceUID and dataset.SOPInstanceUID != other.SOPInstanceUID
    assert dataset.SOPClassUID.name == "Ultrasound Image Storage" and "P4\\2 <é>" in dataset.ImageComments

    decibels, image = read(out / "scan_000001.nii")
    np.testing.assert_allclose(decibels[0], bmodes[1], atol=1e-3)
    np.testing.assert_allclose(image.TransformIndexToPhysicalPoint((44, 60, 0))[:2], (7.2, 16), atol=1e-4)


def test_a_grid_that_runs_backwards_is_turned_round(run, bmodes):
    decibels, image = read(run("nifti", z_m=Z_M, x_m=X_M[::-1]) / "scan_000000.nii")
    np.testing.assert_allclose(decibels[0], bmodes[0, :, ::-1], atol=1e-3)
    np.testing.assert_allclose(image.GetOrigin()[:2], (-6, 10), atol=1e-4)


def test_a_sector_is_scan_converted_so_that_a_point_lies_where_it_should(run, valid):
    iq, ranges, angles = FRAMES[0].copy(), np.linspace(0.02, 0.08, 61), np.linspace(-0.5, 0.5, 45)
    iq[:, 40, 35] = 300
    out = run("dicom,nifti", iq=iq, range_m=ranges, angle_rad=angles, apex_m=np.zeros(2))
    decibels, image = read(out / "scan_000000.nii")
    at = image.TransformIndexToPhysicalPoint(
        [int(n) for n in np.unravel_index(decibels.argmax(), decibels.shape)[::-1]]
    )
    np.testing.assert_allclose(at[:2], 60 * np.array([np.sin(angles[35]), np.cos(angles[35])]), atol=0.2)
    np.testing.assert_allclose(valid(out / "scan_000000.dcm").PixelSpacing[::-1], image.GetSpacing()[:2], rtol=1e-5)


def test_no_spacing_is_made_up_where_none_is_known(run, valid):
    dataset = valid(run("dicom") / "scan_000000.dcm")
    assert "PixelSpacing" not in dataset and "SequenceOfUltrasoundRegions" not in dataset
    assert valid(run("dicom", "--pixel-mm", "0.1,0.3", "--overwrite") / "scan_000000.dcm").PixelSpacing == [0.1, 0.3]


def test_a_map_keeps_its_metres_a_second(cli, valid, tmp_path):
    cli("run", "--engine", "mux", "--input", SAMPLE, "--output", tmp_path, "--format", "npy,dicom,nifti")
    sos, dataset = np.load(tmp_path / "sample_000000.npy"), valid(tmp_path / "sample_000000.dcm")
    for name, within in (("sample_000000.dcm", 0.051), ("sample_000000.nii", 0)):
        values, image = read(tmp_path / name)
        np.testing.assert_allclose(values[0], sos, atol=within)
        np.testing.assert_allclose(image.GetSpacing()[:2], 0.375)
    (mapping,) = dataset.RealWorldValueMappingSequence
    real = dataset.pixel_array * mapping.RealWorldValueSlope + mapping.RealWorldValueIntercept
    assert abs(real - sos).max() < 0.051 and mapping.MeasurementUnitsCodeSequence[0].CodeValue == "m/s"


@pytest.mark.parametrize("kept", [[0, 1, 2, 3], [0, 1, 3]])
def test_clips_keep_the_time_of_each_frame_across_a_rejected_one(run, valid, bmodes, kept):
    iq = FRAMES * np.isin(range(4), kept)[:, None, None, None]
    out = run("dicom-cine,movie,png", "--frame-rate", 25, iq=iq, status=4 - len(kept), z_m=Z_M, x_m=X_M)
    (grey, image), dataset = read(out / "scan_000000.cine.dcm"), valid(out / "scan_000000.cine.dcm")
    np.testing.assert_allclose(grey, (bmodes[kept] + 60) / 60 * 255, atol=0.51)
    np.testing.assert_allclose(image.GetSpacing()[:2], (0.3, 0.1))
    assert dataset.FrameTime == 40 if len(kept) == 4 else dataset.FrameTimeVector == [0, 40, 80]
    with av.open(out / "scan_000000.mp4") as movie:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in movie.decode()]
    np.testing.assert_allclose([time for time, _ in frames], np.array(kept) / 25)
    for number, (_, shown) in zip(kept, frames, strict=True):
        picture = np.array(Image.open(out / f"scan_{number:06}.png").convert("RGB"), float)
        assert abs(picture[: shown.shape[0], : shown.shape[1]] - shown).mean() < 2.5
    assert [json.loads(line)["frames"] for line in (out / "clips.jsonl").read_text().splitlines()] == [len(kept)] * 2
    assert {path.name for path in run("none", "--overwrite").iterdir()} == {".lock", "frames.jsonl", "run.json"}


def test_single_frames_make_one_movie_and_each_cine_its_own(cli, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, frames in (("a1", FRAMES[0]), ("a2", FRAMES[1]), ("b", FRAMES), ("c", FRAMES[:3])):
        np.save(folder / name, frames)
    cli("run", "--engine", "a2a", "--input", folder, "--output", tmp_path / "out", "--format", "movie")
    clips = map(json.loads, (tmp_path / "out/clips.jsonl").read_text().splitlines())
    assert [(clip["files"]["movie"], clip["frames"]) for clip in clips] == [
        ("a1_000000.mp4", 2),
        ("b_000002.mp4", 4),
        ("c_000006.mp4", 3),
    ]


def test_an_openigtlink_client_gets_the_image_with_its_true_matrix(tmp_path, bmodes):
    with Service(tmp_path, "a2a", "--igtl", 0, "--reference", "peak") as service:
        client = pyigtl.OpenIGTLinkClient("127.0.0.1", int(service.process.stdout.readline().rpartition(b":")[2]))
        try:
            for number, (pixel_mm, name) in enumerate((((0.1, 0.3), "B-mode"), (None, "B-mode (no scale)"))):
                service.client(FRAMES[number], pixel_mm=pixel_mm)
                message = client.wait_for_message(name, timeout=20)
                np.testing.assert_allclose(message.image[0], bmodes[number], atol=1e-3)
                matrix = np.diag([*np.negative(pixel_mm or (1, 1))[::-1], 1, 1])  # x and z run against R and A
                np.testing.assert_allclose(message.ijk_to_world_matrix, matrix, atol=1e-5)
                assert message.metadata["frame"] == str(number)
            assert service.stop() == 0 and not service.errors.read_text()
        finally:
            client.stop()


def test_a_glint_or_a_change_of_gain_does_not_make_a_cine_flicker(run):
    iq = np.stack([FRAMES[0]] * 6)
    iq[2:4, :, 5, 5] = 60
    iq[5] *= 1000

    def tissue_db(*options):
        saved = loadmat(run("mat-cine", "--overwrite", *options, iq=iq, z_m=Z_M, x_m=X_M) / "scan_000000.cine.mat")
        assert saved["iq"].shape == (61, 45, 4, 6) and saved["z_m"].size == 61
        compound = abs(saved["iq"].mean(2))[32:44, 14:22]
        shown = saved["bmode_db"][32:44, 14:22]
        np.testing.assert_allclose(shown, (20 * np.log10(compound / saved["reference"])).clip(-60), atol=0.01)
        return shown.mean((0, 1))

    assert np.ptp(tissue_db("--reference", "steady")) < 2 and np.ptp(tissue_db("--reference", "peak")) > 20
    fixed = tissue_db("--reference", "3")
    assert fixed[5] - fixed[0] == pytest.approx(60, abs=0.01)


def test_a_comparison_has_the_raw_frame_beside_the_denoised_on_one_scale(run):
    out = run("comparison,png", z_m=Z_M, x_m=X_M)
    with av.open(out / "scan_000000.comparison.mp4") as movie:
        shown = next(movie.decode()).to_ndarray(format="gray").astype(float)
    picture = np.array(Image.open(out / "scan_000000.png").convert("L"))[: len(shown)]
    raw, denoised = np.hsplit(shown, 2)
    assert abs(denoised - picture).mean() < 2.5
    empty, tissue = np.s_[230:260, 500:570], np.s_[150:200, 230:310]
    assert raw[empty].mean() > denoised[empty].mean() + 40 and abs(raw[tissue].mean() - denoised[tissue].mean()) < 12
