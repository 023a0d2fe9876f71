"""The edge model's fixed stages against physics, and the published networks against their descriptions."""

import msgspec
import numpy as np
import pytest
import rivals
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter1d

from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.mux.synthetic import synthetic_frame
from usct_edge.training.mux.models import unet
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.paper import PaperMux


@pytest.fixture(scope="module")
def edge():
    return EdgeMux(Geometry()).eval()


def seen_by(module, network, frame):
    """What `module` returns while the network runs on a frame."""
    kept = []
    hook = module.register_forward_hook(lambda _, inputs, output: kept.append(output))
    with torch.no_grad():
        network(torch.tensor(frame, dtype=torch.float32)[None])
    hook.remove()
    return kept[0]


def pulses(time_us, amplitude=1.0):
    phase = (np.pi * (np.arange(1000)[:, None] / 10 - time_us[:, :, None])) ** 2
    return np.asarray(amplitude) * (1 - 2 * phase) * np.exp(-phase)


def test_block_coefficients_hold_the_gaussian_filtered_trace(edge):
    frame = np.random.default_rng(0).normal(size=(1, 4, 1, 1000, 161))
    plain, raised = (edge.blocks(torch.tensor(frame + offset).float()) for offset in (0, 3))
    raised.values[..., 0, :] -= raised.offset[:, :, :, None]
    torch.testing.assert_close(raised.values.square().sum(4), raised.energy)
    torch.testing.assert_close(raised.energy, plain.energy, rtol=1e-4, atol=0)
    filtered = edge.blocks.synthesis(np.arange(1000) / 10, 20).T @ plain.values[0, 0, 0].flatten(0, 1).numpy()
    exact = gaussian_filter1d(frame[0, 0, 0], 4.5, axis=0, mode="constant", truncate=8)
    assert np.linalg.norm(filtered - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize(("probe", "z_mm", "x_mm"), [(0, 30.75, 20.25), (1, 53.25, 45.75)])
def test_a_point_scatterer_migrates_to_its_own_cell(edge, probe, z_mm, x_mm):
    geometry = edge.geometry
    frame = pulses(geometry.arrival_us(1520))
    flight_mm = np.hypot(z_mm, geometry.source_x_mm - x_mm)[:, None] + np.hypot(z_mm, geometry.receiver_x_mm - x_mm)
    frame[geometry.echo_paths[probe]] += pulses(flight_mm[None] / 1.52 + 1.1, 0.01)[0]
    images = seen_by(edge.migration, edge, frame)[0].unflatten(1, (6, 4)).sum(1).square().sum(1)[:, 4:]
    assert np.unravel_index(int(images.argmax()), images.shape) == (probe, int(z_mm / 1.5) - 4, int(x_mm / 1.5))


@pytest.mark.parametrize("late_us", [-7.3, 0.11, 4.0])
def test_picks_move_as_the_arrivals_do(edge, late_us):
    due_us = edge.geometry.arrival_us(1520)
    on_time, moved = (
        seen_by(edge.picker, edge, pulses(due_us + np.array([0, late, 0, late])[:, None, None]))[0][0, 2:]
        for late in (0, late_us)
    )
    np.testing.assert_allclose(on_time[..., 2:], 0, atol=0.03)
    np.testing.assert_allclose((moved - on_time)[..., 2:], late_us, atol=0.05)  # under 1 m/s over a crossing
    np.testing.assert_allclose(moved - on_time, late_us, atol=0.15)


def test_unfolding_pixels_is_pixel_shuffle():
    x = torch.randn(2, 12, 5, 3)
    assert torch.equal(unet._unfold_pixels(x), F.pixel_shuffle(x, 2))


def test_path_order_is_only_a_label(small):
    order = [3, 0, 2, 1]
    first, second = (
        EdgeMux(small).eval(),
        EdgeMux(msgspec.structs.replace(small, paths=tuple(small.paths[n] for n in order))),
    )
    second.load_state_dict(first.state_dict())
    frame = torch.tensor(synthetic_frame(small))[None]
    a, b = first(frame), second.eval()(frame[:, order])
    torch.testing.assert_close(a["sos"], b["sos"])
    torch.testing.assert_close(a["attention"][:, order], b["attention"])


@pytest.mark.parametrize("kind", [EdgeMux, PaperMux])
def test_both_presets_learn_on_an_odd_geometry(kind, small):
    odd = msgspec.structs.replace(small, rows=58, columns=23, samples=211, sources=(1.0, 7.3, 15.0), receivers=19)
    network = kind(odd)
    frames = torch.tensor(synthetic_frame(odd)) + 1e-4 * torch.randn(2, *odd.frame_shape)
    outputs = network(frames)
    network.loss(outputs, torch.full((2, 58, 23), 1500.0)).backward()
    assert [name for name, p in network.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []
    torch.testing.assert_close(outputs["attention"].sum(2), torch.ones(2, 4))


def test_the_published_networks_have_their_published_sizes():
    def size(kind):
        return sum(weights.numel() for weights in kind(Geometry()).parameters())

    assert size(PaperMux) == pytest.approx(16.92e6, rel=0.05)
    assert size(rivals.VitInversion) == pytest.approx(28.33e6, rel=0.05)
    assert size(rivals.InversionNet) == 20_447_515


def test_the_paper_preset_routes_twenty_tokens_and_normalises_each_path(small):
    network, frame = PaperMux(small).eval(), torch.tensor(synthetic_frame(small))[None]
    outputs = network(frame)
    assert outputs["routing"].shape[1:3] == (4, 5)
    torch.testing.assert_close(outputs["routing"].sum((1, 2)), torch.ones(1, *network.grid))
    torch.testing.assert_close(network(frame * torch.tensor([3, 0.1, 7, 2]).reshape(4, 1, 1, 1))["sos"], outputs["sos"])
