import json

import numpy as np
import pytest
import torch

from tests.support.iq_scenes import complex_noise, error_db, scene
from usct_edge.runtime.bundled import model_path
from usct_edge.training.a2a.data.samples import Sample, compound
from usct_edge.training.a2a.data.survey import survey
from usct_edge.training.a2a.fitting import edge_steps as edge_fit
from usct_edge.training.a2a.fitting import pretraining
from usct_edge.training.a2a.fitting.fit import fit
from usct_edge.training.a2a.models.checkpoint import starting_weights
from usct_edge.training.a2a.models.edge import EdgeA2A
from usct_edge.training.a2a.scoring.held_out_gain import held_out_gain_db
from usct_edge.training.a2a.simulation import examples
from usct_edge.training.a2a.simulation import random_scenes as scenes
from usct_edge.training.registry import load_checkpoint

NOISY, CLEAN = scene()
edge_only = pytest.mark.parametrize("denoiser_checkpoint", ["edge"], indirect=True)


def error_after(network, noisy=NOISY, clean=CLEAN):
    with torch.no_grad():
        return error_db(compound(network(torch.view_as_real(torch.tensor(noisy)))["denoised"]), clean.mean(0))


@edge_only
def test_the_fit_beats_the_weights_that_it_starts_from(denoiser_checkpoint):
    fitted = load_checkpoint(denoiser_checkpoint)
    assert error_after(fitted.network) < error_after(starting_weights()) - 2
    assert (fitted.probe, fitted.shape) == ("P4", (4, 128, 144)) and fitted.provenance["held_out_gain_db"] > 0
    assert denoiser_checkpoint.with_suffix(".png").read_bytes()[1:4] == b"PNG"


def test_a_mostly_empty_frame_still_gets_its_filter():
    noisy, clean = scene(8, 10, (256, 256))
    assert error_after(fit([Sample(noisy)]).network, noisy, clean) < error_after(starting_weights(), noisy, clean) - 2


def test_the_survey_finds_the_noises_power_and_the_signals_band():
    found = survey(starting_weights(), torch.view_as_real(torch.tensor(NOISY)))
    assert found.noise_power.median().item() == pytest.approx(10**-0.5, rel=0.25)
    assert found.fresh_noise(4).abs().square().mean().item() == pytest.approx(found.noise_power.mean().item(), rel=0.03)
    ratio = found.signal / found.noise
    assert ratio[0, 0] > 10 and ratio[:, 10:22].mean() < 0.3


def test_recorrupted_pairs_rank_networks_as_the_clean_frame_does():
    torch.manual_seed(0)
    found = survey(starting_weights(), torch.view_as_real(torch.tensor(NOISY)))
    pairs, networks = edge_fit.Recorrupter([found]).draw(8, unseen=True), [starting_weights() for _ in range(3)]
    networks[0].taps.data = edge_fit.band_taps([found])
    networks[2].anatomy.head[-1].bias.data[0] += 5  # keeps all the noise
    for scores in ([error_after(n) for n in networks], [edge_fit.errors(n, pairs)[0].mean().item() for n in networks]):
        assert scores == sorted(scores)


def test_the_judge_is_not_fooled_by_darkening_or_blur():
    frame = torch.view_as_real(torch.tensor(scene(snr_db=20)[0]))
    found = survey(starting_weights(), frame)
    assert held_out_gain_db(lambda iq: iq / 10, frame, found, 2) == pytest.approx(0, abs=1e-3)
    assert held_out_gain_db(lambda iq: iq + iq.roll(3, 1) + iq.roll(-3, 1), frame, found, 2) < 0


def test_a_fit_that_does_not_beat_the_plain_compound_is_not_delivered(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("usct_edge.training.a2a.fitting.paper_steps.MAX_STEPS", 2)
    np.save(tmp_path / "tissue.npy", NOISY[:, 40:100, 30:90])
    np.save(tmp_path / "noise.npy", complex_noise(np.random.default_rng(0), 4, 64, 64))
    for name, preset in (("tissue.npy", "paper"), ("noise.npy", "edge")):
        train = "train", "a2a", "--input", tmp_path / name, "--output", tmp_path / "a.pt", "--preset", preset, "--json"
        assert "does not beat the plain compound" in json.loads(cli(*train, status=1).stdout)["error"]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_fit_that_is_worse_than_its_start_gives_the_start(monkeypatch):
    def spoil(network, surveys):
        network.taps.data[:, 4, 0], network.anatomy.head[-1].bias.data[2] = 1, -9
        return 0

    monkeypatch.setattr("usct_edge.training.a2a.fitting.fit.fit_edge", spoil)
    fitted = fit([Sample(NOISY)])
    assert fitted.provenance["kept_start"] and error_after(fitted.network) == error_after(starting_weights())


@edge_only
def test_a_fit_continues_for_its_own_probe_and_leaves_out_bad_frames(cli, denoiser_checkpoint, tmp_path, caplog):
    np.save(tmp_path / "iq.npy", [scene(seed=3)[0], NOISY * 0, scene(seed=4)[0] * [[[1]], [[0]], [[1]], [[1]]]])
    train = "train", "a2a", "--input", tmp_path / "iq.npy", "--output", tmp_path / "a.pt", "--continue-from"
    assert "probe 'P4', not 'L7'" in cli(*train, denoiser_checkpoint, "--probe", "L7", status=2).output
    assert "one of a2a is needed" in cli(*train, model_path("mux", ".pt"), status=2).output
    facts = json.loads(cli(*train, denoiser_checkpoint, "--json").stdout)
    assert (facts["probe"], facts["frames"]) == ("P4", 2) and "all zeros" in caplog.text
    before, after = (error_after(load_checkpoint(path).network) for path in (denoiser_checkpoint, tmp_path / "a.pt"))
    assert after < before + 0.3
    assert "already exists" in cli(*train, denoiser_checkpoint, status=2).output


def test_the_same_seed_gives_the_same_weights_at_any_gain():
    one, other = (fit([Sample(NOISY[:, :50, :41] * gain)]).network.state_dict() for gain in (1, 2.0**-40))
    torch.testing.assert_close(one, other, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("frame", "reason"),
    [(NOISY[:, :12], "16 pixels"), (NOISY[:2] * [[[1]], [[0]]], "Only one sub-aperture"), (NOISY[[0, 0]], "copies")],
)
def test_frames_that_teach_nothing_are_refused(cli, tmp_path, frame, reason):
    np.save(tmp_path / "iq.npy", frame)
    assert reason in cli("train", "a2a", "--input", tmp_path / "iq.npy", "--output", tmp_path / "a.pt", status=2).output


def test_the_random_scanners_focus_a_point_where_it_lies():
    for seed in range(6):
        rng = np.random.default_rng(seed)
        place = torch.tensor([[30.5, 40.5]]) / 64
        images = scenes._images(scenes.Scanner.draw(rng, 64), place, torch.ones(1, 1, dtype=torch.complex64), 64, rng)
        row, column = np.unravel_index(images[0].sum(0).abs().argmax().item(), (64, 64))
        assert abs(row - 40) <= 1 and abs(column - 30) <= 2


def test_pretraining_lowers_its_losses(cli, tmp_path):
    options = "--scanners", 4, "--size", 64, "--steps", 60, "--batch", 4
    cli("train", "a2a-start", *options, "--output", tmp_path / "a.pt")
    batch = pretraining.summarised(
        EdgeA2A(), examples.Bank(4, 64, np.random.default_rng(0), torch.device("cpu")).draw(32)
    )
    untrained, trained, bundled = (
        pretraining.losses(network, batch).sum()
        for network in (EdgeA2A(), load_checkpoint(tmp_path / "a.pt").network, starting_weights())
    )
    assert bundled < trained < untrained


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["edge", "paper"])
def test_a_fit_on_a_gpu(needs, preset):
    needs(torch.cuda.is_available(), "PyTorch sees no GPU")
    network = fit([Sample(NOISY)], preset, device=torch.device("cuda")).network
    assert error_after(network) < (error_after(starting_weights()) - 2 if preset == "edge" else 3)


def test_noise_alone_is_dimmed_and_grows_no_blotch():
    noise = complex_noise(np.random.default_rng(0), 4, 160, 160).astype(np.complex64)
    with torch.no_grad():
        got = compound(starting_weights()(torch.view_as_real(torch.tensor(noise)))["denoised"])
    patches = (abs(got) ** 2).reshape(16, 10, 16, 10).mean((1, 3))
    assert patches.max() < 0.25 * noise.mean(0).var() and patches.max() < 6.3 * np.median(patches)
