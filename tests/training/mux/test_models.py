"""The edge model's fixed stages against physics, and the published networks against their descriptions."""

import msgspec
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter1d

from benchmarks.training.mux import rivals
from tests.support.stored_weights import ANSWERS, seeded
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.models.mux.synthetic import synthetic_frame
from usct_edge.training.mux.models import unet
from usct_edge.training.mux.models.checkpoint import ADDED_IN_FORMAT_2, MUX_PRESETS, MuxCheckpoint
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.paper import PaperMux
from usct_edge.training.mux.models.tuning import Tuning
from usct_edge.training.mux.simulation.imperfections import Imperfections, Scanner
from usct_edge.training.registry import open_checkpoint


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
    images = seen_by(edge.migration, edge, frame)[0][0].sum(1).square().sum(1)[:, 4:]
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


@pytest.mark.parametrize(("z_mm", "x_mm"), [(46.5, 19.5), (109.5, 37.5)])
def test_a_point_that_scatters_forwards_is_imaged_in_its_own_place(edge, z_mm, x_mm):
    geometry = edge.geometry
    frame = pulses(geometry.arrival_us(1450))  # Each trace is timed from its own arrival, whatever the speed.
    for path, depth_mm in zip(geometry.through_paths, (150 - z_mm, z_mm), strict=True):
        out, onward = (
            np.hypot(depth_mm, geometry.source_x_mm - x_mm),
            np.hypot(150 - depth_mm, geometry.receiver_x_mm - x_mm),
        )
        detour_us = (out[:, None] + onward - geometry.distance_mm[path]) / 1.52
        frame[path] += pulses((geometry.arrival_us(1450)[path] + detour_us)[None], 0.05)[0]
    from_body, from_rectum = seen_by(edge.diffraction, edge, frame)[0].sum(1)
    image = (from_rectum + from_body.flip(1))[::2].sum(0)
    row, column = np.unravel_index(int(image.argmax()), image.shape)
    assert abs(row - z_mm // 3) <= 2 and column == x_mm // 3


def test_features_mirror_as_their_frames_do(edge, sample):
    def features(frames):
        with torch.no_grad():
            return edge.prepare(edge.blocks(frames))[0]

    frames = torch.tensor(sample[0])[None]
    for got, expected in (
        (features(frames).mirrored(), features(frames.flip(2, 4))),
        (features(frames).turned_over(), features(frames[:, [2, 3, 0, 1]])),
    ):
        # A band holds a whole number of rays, so a few change bands in the mirror.
        assert max((a - b).norm() / b.norm() for a, b in zip(got, expected, strict=True)) < 0.1


def test_rays_are_back_projected_alike_in_training_and_in_use(edge):
    features, weights = torch.randn(2, 2, 33, 10, 15), torch.rand(2, 2, 33, 10)
    in_training = edge.projector.train()(features, weights)
    torch.testing.assert_close(in_training, edge.projector.eval()(features, weights))


@pytest.mark.parametrize("compressed", [False, True])
def test_imperfections_have_their_stated_size(edge, compressed):
    geometry, basis = edge.geometry, edge.blocks.factors()[1]
    time_us = np.arange(1000)[:, None] / 10
    tone = np.broadcast_to(np.sin(np.pi * time_us) * np.exp(-(((time_us - 60) / 6) ** 2)), geometry.frame_shape)
    scanner = Scanner(geometry, torch.device("cpu"), basis if compressed else None)

    def response(**imperfections):
        """Of each trace at the tone's 0.5 MHz."""
        traces = torch.tensor(np.float32(basis @ tone if compressed else tone))
        got = scanner(traces, Imperfections(**imperfections), np.random.default_rng(0)).numpy()
        spectra = (np.exp(-1j * np.pi * time_us[:, 0]) @ each for each in (basis.T @ got if compressed else got, tone))
        return np.divide(*spectra)

    loss_db = -20 * np.log10(abs(response(attenuation_db_cm_mhz=0.6)[:, 0, 0]))
    np.testing.assert_allclose(loss_db, 0.6 * 0.5 * 0.152 * (60 - 1.1 + np.array([0, 50, 0, 50])), rtol=0.02)
    scattered = response(gain_scatter_db=1, delay_scatter_periods=0.05)[0, 0]
    assert (20 * np.log10(abs(scattered))).std() == pytest.approx(1, rel=0.15)
    assert (np.angle(scattered) / np.pi).std() == pytest.approx(0.05, rel=0.15)
    element = 0.5 ** (0.5 / 0.275) ** 2
    equalised = abs(response(equaliser=(0.55, 0.03))).mean()
    assert equalised == pytest.approx(element**2 / (element**2 + 0.03**2), rel=0.02)


@pytest.mark.parametrize("preset", ["edge", "paper"])
def test_a_checkpoint_of_release_0_3_0_gives_the_map_that_it_gave(preset, small, tmp_path):
    weights = MUX_PRESETS[preset](small).state_dict()
    content = {"format_version": 1, "kind": "mux", "preset": preset, "geometry": msgspec.to_builtins(small)}
    earlier = seeded({name: values for name, values in weights.items() if not name.startswith(ADDED_IN_FORMAT_2)})
    torch.save(content | {"provenance": {}, "weights": earlier}, tmp_path / "m.pt")
    outputs = open_checkpoint(tmp_path / "m.pt").run(synthetic_frame(small))
    with np.load(ANSWERS) as answers:
        assert answers[preset].std() > 1
        np.testing.assert_allclose(outputs["sos"][::4, ::4], answers[preset], atol=0.1)
    assert "uncertainty_m_s" not in outputs


def test_a_checkpoint_keeps_its_own_tuned_constants(small, small_frame, tmp_path):
    maps = []
    for name, tuning in (("usual", Tuning()), ("other", Tuning(echo_gain=50, level_scatter_db=1))):
        torch.manual_seed(0)
        network = MUX_PRESETS["edge"](small, tuning).eval()
        MuxCheckpoint("edge", network, {}).save(tmp_path / f"{name}.pt")
        maps.append(open_checkpoint(tmp_path / f"{name}.pt").run(small_frame)["sos"])
        np.testing.assert_allclose(maps[-1], network(torch.tensor(small_frame)[None])["sos"][0].detach(), atol=1e-3)
    assert abs(maps[0] - maps[1]).max() > 0.02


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
