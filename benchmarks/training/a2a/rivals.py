"""The denoisers that the A2A paper compares with, and a local Wiener gain, written from their descriptions.

Each takes complex (N, H, W) and gives one image in the input's scale: complex, or an envelope if it works on B-mode.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter
from torch import nn

from usct_edge.runtime.models.a2a.limits import DYNAMIC_RANGE_DB
from usct_edge.training.a2a.scoring.metrics import grey
from usct_edge.training.shared.devices import choose_device

STEPS = 300
GREY_GAIN = 4  # on B-mode about its mean, which the networks learn faster from
SPECKLE_DB = 5.57  # the standard deviation of fully developed speckle


def coherence_factor(iq):
    return iq.mean(0) * abs(iq.mean(0)) ** 2 / (abs(iq) ** 2).mean(0).clip(1e-30)


def phase_coherence_factor(iq):
    """The spread of phases is taken on either side of the wrap, against that of uniform ones."""
    spread = np.minimum(np.angle(iq).std(0), np.angle(-iq).std(0))
    return iq.mean(0) * (1 - spread / (np.pi / np.sqrt(3))).clip(0)


def local_wiener(iq, sigma=3):
    """The noise is what differs between apertures."""
    noise, total = (gaussian_filter(power, sigma) for power in (iq.var(0, ddof=1) / len(iq), abs(iq.mean(0)) ** 2))
    return iq.mean(0) * (1 - noise / total.clip(1e-30)).clip(0.03)


def srad(iq, steps=100, step=0.05):
    """Speckle-reducing anisotropic diffusion of the envelope."""
    image = abs(iq.mean(0)).astype(float) + 1e-9 * abs(iq).max()
    for number in range(steps):
        edged = np.pad(image, 1, "edge")
        north, south, west, east = (
            side - image for side in (edged[:-2, 1:-1], edged[2:, 1:-1], edged[1:-1, :-2], edged[1:-1, 2:])
        )
        gradient, laplacian = (
            (north**2 + south**2 + west**2 + east**2) / image**2,
            (north + south + west + east) / image,
        )
        variation = (gradient / 2 - laplacian**2 / 16) / (1 + laplacian / 4) ** 2
        speckle = (0.523 * np.exp(-number * step / 6)) ** 2
        flow = np.pad((1 / (1 + (variation - speckle) / (speckle * (1 + speckle)))).clip(0, 1), (0, 1), "edge")
        image = image + step / 4 * (flow[1:, :-1] * south + flow[:-1, 1:] * east + flow[:-1, :-1] * (north + west))
    return image


def _on_bmode(denoise):
    def wrapped(iq):
        envelope = abs(iq.mean(0))
        image = grey(envelope)
        image = image.mean() + denoise((image - image.mean()) * GREY_GAIN) / GREY_GAIN
        return envelope.max() * 10 ** ((image - 1) * DYNAMIC_RANGE_DB / 20)

    return wrapped


@_on_bmode
def block_matching(image):
    import bm3d

    return bm3d.bm3d(image, GREY_GAIN * SPECKLE_DB / DYNAMIC_RANGE_DB)


class UNet(nn.Module):
    """Of the same widths as A2A's."""

    def __init__(self, inputs, outputs):
        super().__init__()

        def block(a, b):
            return nn.Sequential(
                nn.Conv2d(a, b, 3, padding=1), nn.LeakyReLU(0.1), nn.Conv2d(b, b, 3, padding=1), nn.LeakyReLU(0.1)
            )

        self.down = nn.ModuleList([block(inputs, 16), block(16, 32), block(32, 64)])
        self.up, self.head = nn.ModuleList([block(96, 32), block(48, 16)]), nn.Conv2d(16, outputs, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(x := down(F.max_pool2d(x, 2) if skips else x))
        for up, skip in zip(self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)


def _tensor(values):
    return torch.tensor(values, dtype=torch.float32, device=choose_device("auto"))


def _trained(inputs, outputs, loss):
    torch.manual_seed(0)
    network = UNet(inputs, outputs).to(choose_device("auto"), memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(network, step).backward()
        optimizer.step()
    return network.requires_grad_(False)


@_on_bmode
def deep_image_prior(image):
    """From a smooth random code, as this U-Net is too shallow to make one of white noise."""
    target, coarse = (
        _tensor(image),
        _tensor(np.random.default_rng(0).normal(size=(1, 16, *(n // 8 for n in image.shape)))),
    )
    code = F.interpolate(coarse, image.shape, mode="bilinear")
    network = _trained(
        16, 1, lambda network, _: (network(code + torch.randn_like(code) / 30)[0, 0] - target).square().mean()
    )
    return network(code)[0, 0].numpy(force=True)


def noise_to_noise(iq):
    """Between the compounds of the even and the odd apertures, as IQ, at a random phase."""
    scale = iq.mean(0).std()
    halves = np.stack([iq[::2].mean(0), iq[1::2].mean(0)]) / scale

    def channels(images):
        return _tensor(np.stack([images.real, images.imag], 1))

    def loss(network, step):
        pair = channels(halves * np.exp(2.4j * step))
        return (network(pair[step % 2, None])[0] - pair[1 - step % 2]).square().mean()

    real, imaginary = _trained(2, 2, loss)(channels(halves)).mean(0).numpy(force=True)
    return scale * (real + 1j * imaginary)


@_on_bmode
def noise_to_self(image):
    """One pixel in 16 is replaced by its neighbours' mean, and foretold."""
    target = _tensor(image)[None, None]
    neighbours = (9 * F.avg_pool2d(F.pad(target, (1, 1, 1, 1), "reflect"), 3, 1) - target) / 8
    phase = _tensor((np.indices(image.shape) % 4 * [[[4]], [[1]]]).sum(0))

    def foretold(network, step):
        return network(neighbours.where(phase == step % 16, target)) * (phase == step % 16)

    network = _trained(
        1, 1, lambda network, step: 16 * (foretold(network, step) - target * (phase == step % 16)).square().mean()
    )
    return sum(foretold(network, step) for step in range(16))[0, 0].numpy(force=True)


RIVALS = {
    "CF": coherence_factor,
    "PCF": phase_coherence_factor,
    "SRAD": srad,
    "BM3D": block_matching,
    "DIP": deep_image_prior,
    "N2N": noise_to_noise,
    "N2S": noise_to_self,
    "Wiener": local_wiener,
}
