import json

import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from skimage.metrics import structural_similarity
from torch.multiprocessing.reductions import StorageWeakRef

from usct_edge.runtime.bundled import SAMPLE
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.data.batches import Batches
from usct_edge.training.mux.data.dataset import open_dataset
from usct_edge.training.mux.scoring.lesions import LesionScores
from usct_edge.training.mux.scoring.metrics import Scores
from usct_edge.training.mux.scoring.sweep import sweep
from usct_edge.training.mux.simulation.faults import CLEAN, Faults, inflict, place


def test_metrics_match_independent_implementations():
    rng = np.random.default_rng(0)
    truth = rng.choice([1440.0, 1588.0, 3500.0], (3, 8, 6)).repeat(5, 1).repeat(5, 2)
    predicted = truth + rng.normal(20, 90, truth.shape)
    scores = Scores.over([(torch.tensor(predicted[n]), torch.tensor(truth[n])) for n in (slice(2), slice(2, 3))])
    pairs = list(zip(predicted, truth, strict=True))
    # scikit-image crops a window's half-width, so padding by as much gives OpenPros's zero border.
    padded = [[np.pad((sos - 1300) / 2300, 5) for sos in pair] for pair in pairs]
    ssim = [
        structural_similarity(*pair, data_range=1, gaussian_weights=True, use_sample_covariance=False)
        for pair in padded
    ]
    assert scores.ssim == pytest.approx(np.mean(ssim))
    assert scores.pcc == pytest.approx(np.mean([pearsonr(a.ravel(), b.ravel())[0] for a, b in pairs]))
    assert scores.flat_soft_mae == pytest.approx(
        np.mean([abs(b[b < 1750] - np.median(b[b < 1750])).mean() for b in truth])
    )
    assert scores.mae == pytest.approx(abs(predicted - truth).mean())
    assert scores.rmse == pytest.approx(np.sqrt(np.mean((predicted - truth) ** 2)))
    assert scores.soft_mae == pytest.approx(np.mean([abs(a - b)[b < 1750].mean() for a, b in pairs]))


def test_faults_have_their_stated_strength_on_both_paths_of_an_element(small, small_frame):
    def change(faults):
        damage = place(faults, small, np.random.default_rng(1))
        frames = [inflict(torch.tensor(small_frame)[None], [damage], small, 5)[0].numpy() for _ in range(2)]
        np.testing.assert_array_equal(*frames)
        return frames[0] - small_frame, damage

    noise, _ = change(Faults(snr_db=30))
    assert 20 * np.log10(small_frame.std() / noise.std()) == pytest.approx(30, abs=0.1)
    noise, damage = change(Faults(noisy_sources=2))
    hit = np.isin(np.arange(10), damage.failed_transmitters).reshape(2, 5).repeat(2, 0)
    assert hit.sum(1).tolist() == [2] * 4
    np.testing.assert_allclose(noise.std((2, 3)) / small_frame.std((2, 3)), hit * 10**0.5, rtol=0.05)
    lost, damage = change(Faults(dead_receivers=4))
    dead = np.isin(np.arange(82), damage.failed_receivers).reshape(2, 41)[[0, 1, 1, 0]]
    np.testing.assert_array_equal(lost, -small_frame * dead[:, None, None])


@pytest.mark.parametrize("checkpoint", ["edge"], indirect=True)
def test_a_checkpoint_and_its_onnx_file_score_alike(cli, checkpoint, onnx_file, small_data, tmp_path):
    options = "--data", small_data, "--frames", 2, "--scenarios", "s1,dead-receivers", "--device", "cpu", "--json"
    first, second = (json.loads(cli("eval", model, *options).stdout)["cases"] for model in (checkpoint, onnx_file))
    assert [case["mae"] for case in first] == pytest.approx([case["mae"] for case in second], abs=0.01)
    assert {case["scenario"] for case in first} == {"clean", "S1", "dead-receivers"}
    assert "Fitted the geometry" in cli("eval", checkpoint, *options, "--fit-geometry").stderr
    assert "is not the model's geometry" in cli("eval", "mux", *options, status=2).output


def test_eval_reports_the_engines_own_error_and_findings(cli, engine, sample, tmp_path):
    table = cli("eval", "mux", "--data", SAMPLE, "--scenarios", "S4", "--output", tmp_path).stdout
    clean, *combined = json.loads((tmp_path / "scores.json").read_text())["cases"]
    assert clean["mae"] == pytest.approx(abs(engine(sample[0]).sos - sample[1]).mean(), abs=0.01)
    assert [(case["found"], case["wrongly_named"]) for case in combined] == [(2, 0), (4, 0), (8, 0)]
    assert "S4 moderate" in table and all(
        (tmp_path / name).stat().st_size > 5000 for name in ("curves.png", "maps.png")
    )


def test_a_sweep_keeps_no_maps(small, small_data):
    given = []

    def predict(case, frames, damage, maps):
        assert sum(not storage.expired() for storage in given) <= 1
        sos = torch.full((1, 65, 41), 1500.0)
        given.append(StorageWeakRef(sos.untyped_storage()))
        return sos

    sweep(predict, Batches(open_dataset(small_data, small), torch.device("cpu")), {CLEAN: Faults()})
    assert len(given) == 12


def test_lesion_scores_count_what_is_found_missed_and_invented():
    z, x = np.indices((401, 161)) * 0.375

    def with_discs(*discs):
        sos = np.where(z + x / 2 > 70, 1440.0, 1560.0)  # A long edge is no lesion.
        return np.float32(sum((contrast * (np.hypot(z - at, x - 20) < 4) for at, contrast in discs), sos))

    scores = LesionScores()
    truth = with_discs((8, 60), (24, -50), (40, 80), (120, 90))  # The last is too far from the rectal probe.
    scores.add(with_discs((8, 48), (24, -50), (40, 8)) + 70 * (np.hypot(z - 20, x - 45) < 4), truth, Geometry())
    assert sorted(scores.recovered) == pytest.approx([0.1, 0.8, 1.0], abs=0.01)
    assert scores.as_json() == pytest.approx(
        {"lesions": 3, "lesions_found": 2, "lesions_invented": 1, "contrast_recovered": 0.8}, abs=0.01
    )


def test_eval_reports_coverage_and_a_regions_speed_beside_its_truth(cli, engine, sample):
    options = "--data", SAMPLE, "--scenarios", "clean", "--disc", "gland=30,25,6", "--json"
    facts, result = json.loads(cli("eval", "mux", *options).stdout), engine(sample[0])
    covered = (abs(result.sos - sample[1]) <= result.uncertainty_m_s)[sample[1] < 1750].mean()
    assert facts["cases"][0]["uncertainty_coverage"] == pytest.approx(covered, abs=1e-3)
    z, x = np.indices((401, 161)) * 0.375
    inside, (region,) = np.hypot(z - 25, x - 30) <= 6, facts["regions"]
    expected = [values[inside].mean() for values in (result.sos, result.uncertainty_m_s, sample[1])]
    assert [region[key] for key in ("mean_m_s", "uncertainty_m_s", "true_mean_m_s")] == pytest.approx(expected, abs=0.1)
