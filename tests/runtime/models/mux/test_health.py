import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from usct_edge.runtime import FrameError, Limits, UsctError, load
from usct_edge.runtime.models.mux.health import assess, longest_run
from usct_edge.training.mux.simulation.faults import Faults, inflict, place


def damaged(frame, geometry, faults, seed=0):
    damage = place(faults, geometry, np.random.default_rng(seed))
    return inflict(torch.tensor(frame)[None], [damage], geometry, seed)[0].numpy(), damage


@given(
    faults=st.builds(
        Faults,
        noisy_sources=st.integers(0, 4),
        dead_sources=st.integers(0, 3),
        weak_sources=st.integers(0, 3),
        snr_db=st.sampled_from([None, 30.0, 20.0]),
        noisy_receivers=st.integers(0, 20),
        dead_receivers=st.integers(0, 30),
    ),
    seed=st.integers(0, 1000),
)
def test_exactly_the_failed_elements_are_named(engine, sample, faults, seed):
    frame, damage = damaged(sample[0], engine.geometry, faults, seed)
    health = engine(frame).health
    assert health.failed_transmitters == damage.failed_transmitters
    assert health.failed_receivers == damage.failed_receivers


def test_weak_noisy_and_dead_are_told_apart(engine, sample):
    frame, rng = sample[0].copy(), np.random.default_rng(0)
    frame[:2, 2] *= 0.3
    frame[[0, 3], :, :, 20:30] *= 0.3
    health = engine(frame).health
    assert (health.verdict, health.action) == ("degraded", "re-gel and reseat the probe")
    assert (health.weak_transmitters, health.weak_receivers) == ([2], list(range(20, 30)))
    assert health.transmitters.level_db[0, 2] == pytest.approx(20 * np.log10(0.3), abs=1.5)

    frame[2:, 5] += rng.normal(0, 600, (2, 1000, 161))
    frame[2:, 6] *= 1e-3
    assert engine(frame).health.action == "check the connector"
    frame[1:3, :, :, 100:102] = 0
    found = engine(frame).health.as_json()
    assert (found["noisy_transmitters"], found["dead_transmitters"], found["dead_receivers"]) == (
        [15],
        [16],
        [261, 262],
    )
    assert found["weak_transmitters"] == [2] and "out of service" in found["action"]


@pytest.mark.parametrize("paths", [[0, 1], [1]])
def test_what_a_failed_element_recorded_cannot_reach_the_map(engine, sample, paths):
    maps = []
    for seed in (0, 1):
        frame, rng = sample[0].copy(), np.random.default_rng(seed)
        frame[paths, 4] = rng.normal(0, 600 * (1 + seed), (len(paths), 1000, 161))
        frame[[1, 2], :, :, 50] = rng.normal(0, 600, (2, 10, 1000))
        result = engine(frame)
        assert (result.health.failed_transmitters, result.health.failed_receivers) == ([4], [211])
        assert result.attention[:2, 4].max() < 1e-6
        maps.append(result.sos)
    assert abs(maps[0] - maps[1]).mean() < 0.3


def test_one_fault_does_not_make_its_neighbours_look_weak(engine, sample):
    frame = sample[0].copy()
    frame[:2, 3] *= 10
    assert engine(frame).health.verdict == "ok"
    frame[:2, :7] = 0
    health = engine(frame).health
    assert (health.failed_transmitters, health.weak_transmitters, health.weak_receivers) == (list(range(7)), [], [])
    assert load("mux", limits=Limits(dead_db=-6))(frame).health.failed_receivers == []


def test_poor_contact_of_a_whole_probe_asks_for_gel(engine, sample):
    health = engine(sample[0] * np.array([0.25, 0.5, 1, 0.5])[:, None, None, None]).health
    assert health.action.startswith("re-gel") and health.failed_transmitters == health.failed_receivers == []


def test_noise_on_everything_degrades_a_frame_before_it_is_rejected(engine, sample):
    noise = np.random.default_rng(0).normal(size=sample[0].shape)
    assert engine(sample[0] + 5 * noise).health.verdict == "ok"
    assert "interference" in engine(sample[0] + 20 * noise).health.action
    with pytest.raises(FrameError, match="above the noise"):
        engine(sample[0] + 40 * noise)


@pytest.mark.parametrize("limit", [{"live_receivers": 50}, {"weak_db": 5}, {"weak_db": np.nan}, {"dead_db": "low"}])
def test_impossible_limits_are_refused(limit):
    with pytest.raises(UsctError, match=f"{next(iter(limit))} is"):
        Limits(**limit)


def test_stricter_limits_also_keep_elements_out_of_the_map(engine, sample):
    weak, without = sample[0].copy(), sample[0].copy()
    weak[:2, 2] *= 0.2
    without[:2, 2] = 0
    result = load("mux", limits=Limits(dead_db=-10))(weak)
    assert result.health.failed_transmitters == [2] and engine(weak).health.failed_transmitters == []
    np.testing.assert_allclose(result.sos, engine(without).sos, atol=0.01)


def test_the_paper_preset_drops_failed_transmitters_too(onnx_file, small, small_frame):
    frame, damage = damaged(small_frame, small, Faults(noisy_sources=1, element_snr_db=-15))
    result = load(onnx_file)(frame)
    assert result.health.failed_transmitters == damage.failed_transmitters
    assert result.attention[0, damage.failed_transmitters[0]] < 1e-6


def test_attention_condemns_a_transmitter_only_with_the_statistics(engine, sample):
    outputs = dict(engine.outputs(sample[0]))
    outputs["attention"][:2, [3, 4]] = 0.001
    outputs["transmitter_snr_db"][0, [4, 5]] = 18
    assert assess(outputs, engine.geometry, Limits()).failed_transmitters == [4]


def delayed(frame, paths, samples):
    frame = frame.copy()
    frame[paths] = np.roll(frame[paths], samples, 2)
    return frame


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda x: np.random.default_rng(0).normal(size=x.shape), "no pulse stands out"),
        (lambda x: x + np.random.default_rng(0).normal(0, x.std(), x.shape), "above the noise|no pulse|only"),
        (lambda x: x * (np.arange(10) < 2)[:, None, None], "only 2 of the body probe's 10 transmitters"),
        (lambda x: x * (np.arange(161) < 70), "only 70 of the body probe's 161 receivers"),
        (lambda x: x * np.array([1, 0, 1, 0])[:, None, None, None], "no wave from the body probe reaches"),
        (lambda x: x[[1, 0, 3, 2]], r"path 0 \(body to body\)"),
        (lambda x: x[[0, 2, 1, 3]], r"path 1 \(body to rectal\)"),
        (lambda x: x[:, ::-1], "rules them out"),
        (lambda x: x[..., ::-1], "rules them out"),
        (lambda x: delayed(x, [0, 1, 2, 3], 10), "beside every transmitter, the pulse peaks 1.. us later"),
        (lambda x: x[:, [0, 1, 3, 2, 4, 5, 6, 7, 8, 9]], r"beside transmitters \[2, 3, 12, 13\]"),
        (lambda x: x.clip(-16000, 16000), "clipped"),
        (lambda x: (x / 16).round(), "rounded away"),
        (lambda x: x * (np.arange(1000) < 600)[:, None], "never recorded"),
        (lambda x: x * np.where(np.arange(161) == 44, -1, 1), r"polarity .* \[44, 205\]"),
        (lambda x: x * np.where(np.arange(161) < 80, -1, 1), "polarity"),
        (lambda x: abs(x), "rectified"),
        (lambda x: x * np.linspace(1, 30, 1000)[:, None], "too strong for the direct ones"),
        (lambda x: np.sign(x) * np.log1p(abs(x)), "above the noise|too strong"),
        (lambda x: delayed(x, [1, 3], 150), "rules them out"),
        (lambda x: delayed(x, [1, 3], -150), "rules them out"),
        (lambda x: delayed(x, [3], 20), "between the same places"),
    ],
)
def test_a_frame_with_no_trustworthy_map_is_rejected_with_the_reason(engine, sample, spoil, reason):
    with pytest.raises(FrameError, match=reason) as caught:
        engine(spoil(sample[0]))
    assert caught.value.health.verdict == "unusable" and caught.value.health.action


@given(arrays(bool, (2, 9)))
def test_the_longest_run_stays_on_one_probe(bad):
    runs = [
        list(group)
        for probe, row in enumerate(bad)
        for failed, group in itertools.groupby(range(9 * probe, 9 * probe + 9), lambda n, row=row: row[n % 9])
        if failed
    ]
    longest = max(runs, key=len, default=[])
    assert longest_run(bad) == (len(longest), longest[0] if longest else 0)


def test_the_report_tells_what_persists_from_what_comes_and_goes(cli, sample, tmp_path):
    frames = np.stack([sample[0]] * 6).astype(np.int16)
    frames[:, 1:3, :, :, 40:44] = 0
    frames[2, 1:3, :, :, 44:46] = 0
    frames[::2, :2, 3] = 0
    frames[5] = frames[5, [1, 0, 3, 2]]
    np.save(tmp_path / "scan.npy", frames)
    cli(
        "run",
        "--engine",
        "mux",
        "--input",
        tmp_path / "scan.npy",
        "--output",
        tmp_path / "out",
        "--probe",
        "$^_$",
        status=1,
    )
    report = json.loads(cli("report", tmp_path / "out", "--json").stdout)
    assert report["frames"] == {"ok": 0, "degraded": 5, "rejected": 1} and report["probe"] == "$^_$"
    assert report["receivers"]["persistently failed"] == [201, 202, 203, 204]
    assert report["receivers"]["intermittently failed"] == [205, 206]
    assert report["transmitters"]["intermittently failed"] == [3]
    assert report["longest_failed_run"] == {"length": 6, "first": 201, "frame": 2}
    assert (tmp_path / "out/health.pdf").read_bytes().startswith(b"%PDF")
    assert "already exists" in cli("report", tmp_path / "out", "--output", tmp_path / "out/health.pdf", status=2).output
    assert "no. 201-204 of the rectal probe" in cli("report", tmp_path / "out").output
    assert (tmp_path / "out/health-2.pdf").exists()


@pytest.mark.parametrize(
    ("fault", "reason", "action"),
    [
        ("noise", "above the noise", "interference"),
        ("wiring", "polarity", "wiring"),
        ("unplugged", "all zeros", "connected and firing"),
        ("silent", "body probe's transmitters are silent", "body probe's connector"),
        ("deaf", "body probe's receivers are deaf", "body probe's connector"),
    ],
)
def test_the_report_blames_no_element_for_a_fault_of_the_whole(cli, sample, tmp_path, fault, reason, action):
    frames = np.stack([sample[0]] * 3)
    if fault == "noise":
        frames[1:] += 0.4 * frames.std() * np.random.default_rng(0).standard_normal(frames.shape[1:], np.float32)
    elif fault == "wiring":
        frames[1:, [0, 3], :, :, 70] *= -1
    else:
        frames[1:, {"unplugged": [0, 1, 2, 3], "silent": [0, 1], "deaf": [0, 3]}[fault]] = 0
    np.save(tmp_path / "scan.npy", frames)
    assert (
        reason
        in cli(
            "run", "--engine", "mux", "--input", tmp_path / "scan.npy", "--output", tmp_path / "out", status=1
        ).output
    )
    report = json.loads(cli("report", tmp_path / "out", "--json").stdout)
    assert action in report["action"] and list(report["other_rejections"].values()) == [2]
    assert not any([*report["receivers"].values(), *report["transmitters"].values()])
