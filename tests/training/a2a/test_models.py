"""Real channels against PyTorch's own complex arithmetic, and the losses against the paper's equations."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from usct_edge.training.a2a.data import passband
from usct_edge.training.a2a.models import complex_layers as pairs
from usct_edge.training.a2a.models.checkpoint import A2ACheckpoint
from usct_edge.training.a2a.models.edge import EdgeA2A, Moments, mixtures
from usct_edge.training.a2a.models.paper import PaperA2A, contrastive_loss, swap_loss
from usct_edge.training.registry import load_checkpoint
from usct_edge.training.shared.checkpoint import load_data, save_data


def as_complex(channels):
    return torch.complex(channels[:, 0::2], channels[:, 1::2])


def native_convolution(layer, z):
    bias = torch.complex(layer.bias[0::2], layer.bias[1::2])
    return F.conv2d(z, torch.complex(*layer.weight), bias, padding="same")


def native_pool(z):
    return z.flatten(2).gather(2, (at := F.max_pool2d(z.abs(), 2, return_indices=True)[1]).flatten(2)).view(at.shape)


def test_the_paper_network_equals_one_of_native_complex_operations():
    torch.manual_seed(0)
    network, iq = PaperA2A(3, tie=1e-9), torch.randn(3, 16, 24, 2)
    for name, weights in network.named_parameters():
        if name.endswith("bias"):
            weights.data.normal_(0, 0.1)

    def through(block, z):
        for layer, activation in zip(block[::2], block[1::2], strict=True):
            z = native_convolution(layer, z)
            z = torch.polar((z.abs() + activation.bias).relu(), z.angle())
        return z

    z = torch.view_as_complex(iq)[None]
    scale, skips = z.abs().square().mean().sqrt() / network.input_rms, []
    for level in network.anatomy.levels:
        skips.append(through(level, native_pool(skips[-1]) if skips else z / scale))
    assert [skip.shape[1] for skip in skips] == [16, 32, 64]
    z = skips.pop()
    for narrow, level in zip(network.decoder.narrow, network.decoder.levels, strict=True):
        z = through(level, native_convolution(narrow, z).repeat_interleave(2, 2).repeat_interleave(2, 3) + skips.pop())
    expected = native_convolution(network.decoder.head, z)[0] * scale
    torch.testing.assert_close(network(iq)["denoised"], torch.view_as_real(expected), atol=1e-5, rtol=1e-4)


def test_pooling_does_not_jump_at_a_tie():
    pooled = [
        pairs.max_pool(torch.tensor([[[[1.0, -size], [0, 0]], [[0, 0], [0, 0]]]]))[0, 0].item()
        for size in (0.97, 1 - 1e-6, 1 + 1e-6, 1.03)
    ]
    assert pooled == pytest.approx([1, 0, 0, -1.03], abs=1e-3)


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3, 11]))
def test_the_band_filter_equals_a_native_complex_convolution(height, width, taps):
    torch.manual_seed(height)
    iq, axial, lateral = torch.randn(2, height, width, 2), torch.randn(taps), torch.randn(taps, 2)
    kernel = axial[:, None] * torch.view_as_complex(lateral)
    expected = F.conv2d(torch.view_as_complex(iq)[:, None], kernel[None, None], padding="same")[:, 0]
    got = pairs.band_filter(iq, *pairs.band_kernels(axial, lateral))
    torch.testing.assert_close(got, torch.view_as_real(expected), atol=1e-4, rtol=1e-4)


def test_any_taps_shift_no_phase_and_have_the_response_that_they_were_made_for():
    torch.manual_seed(0)
    network, k = EdgeA2A(), torch.fft.fftfreq(passband.PATCH)
    wanted = torch.stack([(-((k / 0.2) ** 2)).exp(), (-(((k - 0.1) / 0.15) ** 2)).exp()])
    network.taps.data = torch.view_as_real(passband.taps_of(wanted)).clone()
    for kz, kx in ((0, 0), (3, 5), (-2, -3)):
        wave = torch.exp(2j * math.pi * (k[kz] * torch.arange(24)[:, None] + k[kx] * torch.arange(24)))
        gain = torch.view_as_complex(network.band(torch.view_as_real(wave)[None])[0, 12, 12]) / wave[12, 12]
        assert (
            gain.real.item() == pytest.approx(float(wanted[0, kz] * wanted[1, kx]), abs=0.01) and abs(gain.imag) < 1e-5
        )


def test_the_moments_are_the_mixtures_covariances():
    inside, whole = torch.randn(2, 1, 3, 6, 8, 2, generator=torch.Generator().manual_seed(0))
    (y, slow, fast), (raw_y, _, raw_fast) = torch.view_as_complex(inside[0]), torch.view_as_complex(whole[0])
    expected = [z.abs() ** 2 for z in (y, slow, fast, raw_y - y, raw_fast - fast)]
    expected += [part for other in (slow, fast) for part in torch.view_as_real(y * other.conj()).unbind(2)]
    torch.testing.assert_close(
        Moments()(inside, whole)[0], F.avg_pool2d(torch.stack(expected), 2), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("apertures", range(2, 9))
def test_the_mixtures_are_orthonormal(apertures):
    mix = mixtures(apertures)[: min(3, apertures)]
    torch.testing.assert_close(mix @ mix.T, torch.eye(len(mix)), atol=1e-6, rtol=0)


def test_the_losses_follow_the_papers_equations():
    torch.manual_seed(0)
    decoded, target = torch.randn(2, 2, 6, 4, 4)
    a, b = as_complex(decoded), as_complex(target)
    expected = ((a - b).abs() ** 2 + (a.abs() - b.abs()) ** 2).mean((1, 2, 3)).sum()
    torch.testing.assert_close(swap_loss(decoded, target, torch.ones(4, 4)), expected)

    one, other, third = torch.eye(4).reshape(4, 1, 2, 2)[:3]
    apart = contrastive_loss([torch.stack([one, 3 * one])] * 3, [torch.stack([other, third])] * 3)
    assert apart.item() == pytest.approx(-3 * math.log(math.e / (math.e + 3)))
    assert contrastive_loss([torch.stack([one, one])], [torch.stack([one, one])]).item() == pytest.approx(math.log(4))


def test_a_paper_checkpoint_keeps_the_pooling_that_it_was_fitted_with(tmp_path):
    A2ACheckpoint("paper", PaperA2A(2, tie=0.3), {}, None, (2, 16, 16)).save(path := tmp_path / "a.pt")
    assert load_checkpoint(path).network.anatomy.tie == 0.3
    save_data({name: value for name, value in load_data(path).items() if name != "tie"}, path)  # as release 0.2 wrote
    assert load_checkpoint(path).network.anatomy.tie == 0.004
