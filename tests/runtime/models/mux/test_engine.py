"""The bundled model on the bundled scan, which comes from a phantom and a solver that it was not trained on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from usct_edge.runtime import FrameError, UsctError, load
from usct_edge.runtime.core.gpu import find_gpu
from usct_edge.runtime.models.mux.synthetic import synthetic_frame


def test_the_map_is_far_nearer_the_truth_than_any_constant(engine, sample):
    frame, truth = sample
    result = engine(frame)
    assert result.sos.dtype == np.float32 and result.health.verdict == "ok"
    assert abs(result.sos - truth).mean() < min(16, abs(np.median(truth) - truth).mean() / 2.5)
    np.testing.assert_allclose(result.attention.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(result.routing.sum((0, 1)), 1, atol=1e-5)


def test_each_probes_echoes_feed_its_own_half(engine, sample):
    body, _, rectal, _ = engine(sample[0]).routing[:, 0]
    assert rectal[:20].mean() > 0.2 > 0.01 > rectal[30:].max() and body[30:].mean() > 0.2 > 0.01 > body[:20].max()


@given(exponent=st.integers(-200, 200), sign=st.sampled_from([1, -1]))
def test_gain_and_polarity_do_not_matter(engine, sample, exponent, sign):
    scaled = sample[0].astype(np.float64) * (sign * 10.0**exponent)
    assert abs(engine(scaled).sos - engine(sample[0]).sos).mean() < 0.01


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x.astype(np.int16),
        lambda x: x.astype(">f4"),
        lambda x: np.asfortranarray(x.reshape(40, 1000, 161)),
        lambda x: x * np.float32(1e-30),
        lambda x: x * np.float32(1e30),
    ],
)
def test_how_a_frame_is_stored_does_not_matter(engine, sample, stored):
    assert abs(engine(stored(sample[0])).sos - engine(sample[0]).sos).mean() < 0.01


def test_sixteen_bits_with_no_noise_are_enough(engine):
    frame = synthetic_frame(engine.geometry)
    frame[:, :, 900] = 1e-5  # under one count
    assert engine((frame * (32767 / frame.max())).round().astype(np.int16)).health.verdict == "degraded"


def test_coupling_loss_is_taken_out(engine, sample):
    frame = sample[0] * np.float32(np.random.default_rng(0).uniform(0.5, 0.9, (2, 10)).repeat(2, 0)[..., None, None])
    assert abs(engine(frame).sos - engine(sample[0]).sos).mean() < 0.3


def test_each_receivers_constant_offset_is_taken_out(engine, sample):
    offset = sample[0] + np.random.default_rng(0).integers(-300, 900, 161).astype(np.float32)
    assert abs(engine(offset).sos - engine(sample[0]).sos).mean() < 0.01
    # Beside an offset of half the range, single precision rounds at a hundredth of a count.
    assert abs(engine((sample[0] + 32768).astype(np.uint16)).sos - engine(sample[0]).sos).mean() < 0.25


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.reshape(40, 1000, 161).transpose(0, 2, 1), r"\(40, 161, 1000\), but this model takes"),
        (lambda x: x[None], "one frame at a time"),
        (lambda x: x + 0j, "complex64 values"),
        (lambda x: x > 0, "bool values"),
        (lambda x: [[1], [1, 2]], "not an array"),
        (lambda x: x * 0, "all zeros"),
        (lambda x: np.where(x == x.max(), np.nan, x).astype("f2"), "NaN or infinite"),
    ],
)
def test_a_bad_frame_is_refused_with_its_cause(engine, sample, spoil, message):
    with pytest.raises(FrameError, match=message):
        engine(spoil(sample[0]))


def test_files_that_are_not_engines_are_named_as_such(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(b"\x08\x08\x12")
    (tmp_path / "empty.onnx").touch()
    for name, message in (
        ("cut.onnx", "cannot be read as an ONNX model"),
        ("empty.onnx", "cannot be read as an ONNX model"),
        ("missing.plan", "does not exist"),
        ("mux.pt", "export onnx"),
    ):
        with pytest.raises(UsctError, match=message):
            load(tmp_path / name)


@pytest.mark.skipif(find_gpu() is not None, reason="there is a GPU")
def test_cuda_is_never_quietly_replaced_by_the_cpu(monkeypatch, caplog):
    with pytest.raises(UsctError, match="no NVIDIA GPU"):
        load("mux", "cuda")
    monkeypatch.setattr("usct_edge.runtime.core.gpu.find_gpu", lambda: "a GPU that ONNX Runtime cannot reach")
    with pytest.raises(UsctError, match="cannot use the GPU"):
        load("mux", "cuda")
    assert load("mux", "auto").backend.name.endswith("the CPU") and "Running on the CPU" in caplog.text
