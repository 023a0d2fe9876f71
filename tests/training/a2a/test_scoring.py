"""The simulated scenes against physics, and the scores and rivals against closed forms."""

import json

import numpy as np
import pytest

from benchmarks.training.a2a import rivals
from tests.support.iq_scenes import complex_noise
from usct_edge.runtime.core.grid import Grid
from usct_edge.training.a2a.scoring import metrics


@pytest.fixture(scope="module")
def wires(cli, tmp_path_factory):
    path = tmp_path_factory.mktemp("sau") / "wires.npz"
    cli("simulate", "sau", "--output", path, "--scene", "wires", "--apertures", 2, "--snr-db", 6, "--frames", 2)
    return path


def test_a_wire_is_focused_in_place_to_the_arrays_width_at_the_stated_noise(wires):
    scene = np.load(wires)
    envelope = abs(scene["clean"].mean(0))
    row, column = np.unravel_index((envelope * scene["roi_wire"]).argmax(), envelope.shape)
    np.testing.assert_allclose([scene["x_m"][column], scene["z_m"][row]], [-0.012, 0.06], atol=3.4e-4)
    assert abs(np.angle(scene["clean"][0, row, column] / scene["clean"][1, row, column])) < 0.4
    # The receive aperture gives sinc(u), and two sources half of it apart cos(pi u / 2): half amplitude at u = 0.45.
    expected_mm = 0.9 * 0.616 * np.hypot(12, 60) / (20.48 * np.cos(np.arctan(0.2)) ** 2)
    grid = Grid.of(scene["z_m"], scene["x_m"])
    assert metrics.wire_width(envelope, scene["roi_wire"], grid) == pytest.approx(expected_mm, rel=0.1)
    signal, noise = (
        np.mean(abs(iq[..., scene["roi_signal"]]) ** 2) for iq in (scene["clean"], scene["iq"] - scene["clean"])
    )
    assert 10 * np.log10(signal / noise) == pytest.approx(6, abs=0.01)


def test_eval_scores_plain_and_denoised_from_the_users_regions(cli, wires, tmp_path):
    facts = json.loads(cli("eval", "a2a", "--data", wires, "--output", tmp_path, "--json").stdout)
    plain, denoised, truth = facts["scores"].values()
    assert denoised["error_db"] < plain["error_db"] - 2.5 and denoised["gcnr"] > plain["gcnr"] + 0.1
    assert denoised["wire_mm"] == pytest.approx(truth["wire_mm"], rel=0.15) and facts["held_out_gain_db"] > 0
    assert json.loads((tmp_path / "scores.json").read_text()) == facts and (tmp_path / "images.png").exists()

    alone = json.loads(cli("eval", "a2a", "--data", wires, "--frame", 1, "--json").stdout)
    assert alone["by_frame"] == facts["by_frame"][1:] and (tmp_path / "images.pdf").read_bytes().startswith(b"%PDF")
    assert plain["gcnr"] == pytest.approx(np.mean([row["plain"]["gcnr"] for row in facts["by_frame"]]), abs=1e-4)

    same = "--disc", "signal=14,55,3", "--disc", "noise = 14, 65, 3"
    assert abs(json.loads(cli("eval", "a2a", "--data", wires, *same, "--json").stdout)["scores"]["plain"]["snr_db"]) < 2
    np.savez(tmp_path / "regions.npz", roi_signal=np.ones((9, 9)))
    for options, message in (
        (("--disc", "signal=0,500,3"), "holds no pixel"),
        (("--disc", "liver=0,50,3"), "NAME=X,Z,RADIUS"),
        (("--regions", tmp_path / "regions.npz"), "has the shape (9, 9)"),
        (("--scenarios", "S1"), "not for this kind of model"),
    ):
        assert message in cli("eval", "a2a", "--data", wires, *options, status=2).output


def test_contrast_of_two_speckle_fields_matches_its_closed_forms():
    image, upper = complex_noise(np.random.default_rng(0), 400, 400), np.arange(400)[:, None].repeat(400, 1) < 200
    image[~upper] /= np.sqrt(10)
    found = metrics.scores(image, {"signal": upper, "noise": ~upper, "faint": ~upper})
    assert found["gcnr"] == pytest.approx(10 ** (-1 / 9) - 10 ** (-10 / 9), abs=0.01)
    assert found["cnr_db"] == pytest.approx(20 * np.log10(10 / (5.57 * np.sqrt(2))), abs=0.2)
    assert (found["snr_db"], found["faint_db"]) == pytest.approx((10, -10), abs=0.1)
    assert metrics.scores(image**3, {"signal": upper, "noise": ~upper})["gcnr"] == found["gcnr"]


def test_error_psnr_and_width_match_their_closed_forms():
    clean, noise = complex_noise(np.random.default_rng(0), 2, 300, 300)
    assert metrics.error_db(3j * (clean + noise / 3), clean) == pytest.approx(-10, abs=0.1)
    assert metrics.scores(np.full((20, 20), 0.5), {}, np.ones((20, 20)))["psnr_db"] == pytest.approx(20, abs=0.05)
    profile = np.exp(-0.5 * ((np.arange(60) - 30) / 4) ** 2)[None]
    assert metrics.wire_width(profile, profile > 0, None) == pytest.approx(4 * 2.355, rel=0.01)


def test_the_rivals_keep_coherent_tissue_and_smooth_or_dim_noise(monkeypatch):
    monkeypatch.setattr(rivals, "STEPS", 60)
    noise = complex_noise(np.random.default_rng(0), 8, 48, 48)
    for name in ("CF", "PCF", "Wiener"):
        np.testing.assert_allclose(rivals.RIVALS[name](noise[[0] * 4]), noise[0], atol=1e-6)
        assert rivals.RIVALS[name](noise).var() < 0.2 * noise.mean(0).var()
    assert rivals.noise_to_noise(noise).var() < 0.2 * noise.mean(0).var()
    for name in ("SRAD", "DIP", "N2S"):
        before, after = (np.log(abs(image)) for image in (noise.mean(0), rivals.RIVALS[name](noise)))
        assert after.std() < 0.7 * before.std() and abs(after.mean() - before.mean()) < 0.5


def test_small_regions_of_one_speckle_do_not_differ_and_a_distant_glint_changes_no_score():
    image, (z, _) = complex_noise(np.random.default_rng(0), 40, 10), np.indices((40, 10))
    regions = {"signal": z < 3, "noise": z > 36}
    before = metrics.scores(image, regions)
    image[20, 5] = 1000
    assert before["gcnr"] < 0.25 and metrics.scores(image, regions) == before
