"""Training examples from simulated scenes, augmented with noise, faults, motion, sector masks and a band filter."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from usct_edge.runtime.models.a2a.limits import MAX_APERTURES
from usct_edge.training.a2a.data import passband
from usct_edge.training.a2a.data.smoothing import smoothed
from usct_edge.training.a2a.models.edge import mixtures
from usct_edge.training.a2a.simulation import random_scenes as scenes

CLUTTER_EXPONENT = 3  # The target keeps the tissue fraction raised to this power.
MIN_KEPT = 0.015  # the smallest fraction of the power that the target keeps
# The target dims a background that is below both of these levels. The dimming reaches 10 dB a few dB further down.
BACKGROUND_DB = -28  # relative to the bright tissue
CLEAR_DB = 11  # relative to the noise


class Examples(NamedTuple):
    """A batch of training examples. The last three fields describe the first mixture, which is the compound."""

    whole: Tensor  # (batch, 3, H, W) complex, the noisy mixtures
    inside: Tensor  # (batch, 3, H, W) complex, the noisy mixtures after the band filter
    clean: Tensor  # (batch, H, W) complex, without noise
    tissue: Tensor  # (batch, H, W), the fraction of the clean power to keep
    noise_power: Tensor  # (batch, H, W)


class Bank:
    """Simulated scenes in memory. Each draw augments them with new noise, faults and masks."""

    def __init__(self, scanners: int, size: int, rng: np.random.Generator, device: torch.device) -> None:
        self.rng = rng
        self.device = device
        self.echoes = torch.empty(
            scanners, scenes.SCENES, MAX_APERTURES, size, size, dtype=torch.complex64, device=device
        )
        self.tissue = torch.empty_like(self.echoes[:, :, 0].real)
        self.noise = torch.empty_like(self.echoes[:, 0])
        self.apertures = np.zeros(scanners, int)
        for n in trange(scanners, desc="Simulating", unit="scanner", disable=None):
            self.echoes[n], self.tissue[n], self.noise[n], self.apertures[n] = scenes.simulate(rng, size, device)
        self.mixtures = np.zeros((MAX_APERTURES + 1, 3, MAX_APERTURES), np.float32)
        for count in range(2, MAX_APERTURES + 1):
            self.mixtures[count, :, :count] = mixtures(count)

    def draw(self, batch: int) -> Examples:
        """Return `batch` randomly chosen scenes, each with its own random augmentation."""
        rng = self.rng
        shape = self.noise.shape[2:]
        scanner, scene = rng.integers(len(self.noise), size=batch), rng.integers(scenes.SCENES, size=batch)
        count = self.apertures[scanner]
        mix = self.mixtures[count]
        gain_shape = (batch, 1, MAX_APERTURES)
        scanner_at, scene_at = torch.tensor(np.stack([scanner, scene])).to(self.device, non_blocking=True)

        gains = np.exp(
            rng.normal(size=gain_shape) * (self._uniform_or_zero(batch, 0.3, 0, 0.3))
            + 1j
            * rng.normal(size=gain_shape)
            * (self._uniform_or_zero(batch, 0.4, 0, 0.6) + self._uniform_or_zero(batch, 0.08, 0, 2))
        )
        levels = np.exp(
            rng.normal(size=gain_shape) * self._uniform_or_zero(batch, 0.3, 0, 0.2)
            + 1j * rng.uniform(0, math.tau, gain_shape)
        )
        dead = (np.arange(MAX_APERTURES) == rng.integers(count)[:, None, None]) & (rng.random((batch, 1, 1)) < 0.1)
        levels = mix * levels * ~(dead & (rng.random((batch, 1, 1)) < 0.5))
        clean = self._mixed(mix * gains * ~dead, self.echoes[scanner_at, scene_at])
        noise = self._mixed(levels, self.noise[scanner_at])
        noise = self._recoloured(
            noise,
            self._mixed(levels, torch.randn(batch, MAX_APERTURES, *shape, dtype=noise.dtype, device=self.device)),
        )

        z, x = (torch.linspace(0, 1, length, device=self.device) for length in shape)
        z = z[:, None]
        # The SNR is relative to the brighter tissue. The noise rises with depth under time-gain compensation.
        local_power = smoothed(_power(clean[:, :1]), [4, 4])
        ranked = local_power[..., ::4, ::4].flatten(1).sort().values
        bright = ranked[:, round(0.92 * ranked.shape[1]), None, None, None]
        snr_db = np.where(
            rng.random((batch, 1, 1)) < 0.7, rng.uniform(-2, 25, (batch, 1, 1)), rng.uniform(20, 60, (batch, 1, 1))
        )
        slope_db = self._on_device(self._uniform_or_zero(batch, 0.4, -5, 25))
        noise = noise * 10 ** ((slope_db * (z - 0.5) - self._on_device(snr_db)) / 20)
        clean, local_power = clean / bright.sqrt(), local_power / bright
        noise_power = smoothed(_power(noise[:, 0]), [10, 10])
        clean, tissue = self._with_lesions(
            clean, local_power, self.tissue[scanner_at, scene_at, None], noise_power[:, None]
        )

        opening = self._on_device(self._uniform_or_zero(batch, 0.25, 0.3, 1.2))
        apex = self._on_device(rng.uniform(0, 0.4, (batch, 1, 1)))
        in_view = (opening == 0) | (
            ((x - 0.5).abs() < opening * (z + apex)) & (torch.hypot(x - 0.5, z + apex) < 1 + apex)
        )
        carrier = self._on_device(self._uniform_or_zero(batch, 0.3, -math.pi, math.pi)) * z * shape[0]
        modulation = torch.polar(in_view.float(), carrier.expand_as(in_view))
        clean, whole = clean * modulation, (clean + noise) * modulation
        images = (
            whole,
            self._band_filtered(whole, clean[:, 0]),
            clean[:, 0],
            tissue,
            noise_power * in_view[:, 0],
        )
        if rng.random() < 0.1:
            return Examples(*(image.mT for image in images))
        return Examples(*images)

    def _with_lesions(
        self, clean: Tensor, local_power: Tensor, share: Tensor, noise_power: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Add small lesions to `clean`. Return it, and the fraction (batch, H, W) of each pixel's power to keep.

        A denoiser tends to lose small lesions near the noise level, and the random scenes have too few of them. The
        added lesions take their speckle from elsewhere in the scene.
        """
        batch = len(clean)
        size = clean.shape[-1]
        rng = self.rng
        z, x = torch.arange(size, device=self.device)[:, None], torch.arange(size, device=self.device)
        lesion_power = torch.zeros_like(local_power)
        for _ in range(3):
            row, column, aspect = (
                self._on_device(rng.uniform(low, high, (batch, 1, 1)))
                for low, high in ((0, size), (0, size), (0.7, 1.4))
            )
            radius = self._on_device(np.exp(rng.uniform(np.log(7), np.log(30), (batch, 1, 1))))
            level = self._on_device(10 ** rng.uniform(-0.3, 0.9, (batch, 1, 1)) * (rng.random((batch, 1, 1)) < 0.4))
            lesion_power = lesion_power + level * (radius - torch.hypot(z - row, (x - column) / aspect)).div(3).clamp(
                0, 1
            )
        shift = tuple(map(int, rng.integers(size // 4, 3 * size // 4, 2)))
        lesion_power = lesion_power * noise_power * share.roll(shift, (2, 3)) ** 4
        clean = clean + (clean / local_power.clamp(min=1e-12).sqrt()).roll(shift, (2, 3)) * lesion_power.sqrt()
        # Where clutter is most of the power, tissue cannot be separated from it, so both are attenuated.
        kept = share**CLUTTER_EXPONENT
        # A background far below the bright tissue, such as blood, is attenuated too, unless it is well above the noise.
        background = ((BACKGROUND_DB - 10 * (share * local_power).clamp(min=1e-12).log10()) / 6).clamp(0, 1)
        snr = share * local_power / noise_power.clamp(min=1e-20)  # A pixel that no element hears has no noise.
        buried = ((CLEAR_DB - 10 * snr.clamp(min=1e-12).log10()) / 5).clamp(0, 1)
        kept = (kept * 10 ** (-background * buried)).clamp(min=MIN_KEPT)
        return clean, ((kept * local_power + lesion_power) / (local_power + lesion_power).clamp(min=1e-12))[:, 0]

    def _recoloured(self, beamformed: Tensor, white: Tensor) -> Tensor:
        """Return a random mix of beamformed channel noise and white noise, which is sometimes low-pass filtered."""
        batch = len(white)
        rng = self.rng
        blur = self._uniform_or_zero(batch, 0.3, 0.3, 1.2)
        down, across = (torch.fft.fftfreq(length, device=self.device) for length in white.shape[2:])
        response = (-2 * math.pi**2 * self._on_device(blur) ** 2 * (down[:, None] ** 2 + across**2)).exp()
        white = torch.fft.ifft2(torch.fft.fft2(white) * response / response.square().mean((2, 3), keepdim=True).sqrt())
        share = self._on_device(rng.uniform(-1.2, 1.8, (batch, 1, 1)).clip(0, 1))
        return beamformed * (1 - share).sqrt() + white * share.sqrt()

    def _band_filtered(self, whole: Tensor, clean: Tensor) -> Tensor:
        """Apply the band filter that a fit would design at a random SNR. A quarter of the examples get no filter."""
        batch = len(whole)
        height, width = whole.shape[2:]
        pair = torch.stack([clean, whole[:, 0] - clean], 1)[
            ..., : 4 * passband.PATCH + height // 4, width // 4 : -width // 4
        ]
        signal, noise = (_power(passband.spectra(pair)).mean(2) + 1e-20).unbind(1)
        snr = 10 ** self._on_device(self.rng.uniform(-0.8, 1.5, (batch, 1, 1)))[:, 0]
        noise = noise * signal.mean((1, 2), keepdim=True) / noise.mean((1, 2), keepdim=True) / snr
        frequencies = torch.arange(passband.PATCH, device=self.device) * math.tau / passband.PATCH
        for axis in (frequencies, frequencies[:, None]):  # Some fits misjudge the band.
            phase = self._on_device(self.rng.uniform(0, math.tau, (batch, 1)))
            noise = (
                noise
                * (
                    self._on_device(self._uniform_or_zero(batch, 0.12, 0, 3)[:, 0])
                    * (int(self.rng.integers(1, 5)) * axis + phase).cos()
                ).exp()
            )
        response = passband.responses(signal, signal + noise)
        response = response.where(self._on_device(self.rng.random((batch, 1, 1)))[:, 0] > 0.25, 1)
        axial, lateral = passband.taps_of(response).unbind(1)
        padded = height + 16, width + 16
        response = (
            passband.response_of(axial, padded[0])[:, None, :, None]
            * passband.response_of(lateral, padded[1])[:, None, None]
        )
        return torch.fft.ifft2(torch.fft.fft2(whole, padded) * response)[..., :height, :width]

    def _uniform_or_zero(self, batch: int, chance: float, low: float, high: float) -> np.ndarray:
        """Return (batch, 1, 1) values, each uniform from `low` to `high` with probability `chance`, and otherwise 0."""
        return self.rng.uniform(low, high, (batch, 1, 1)) * (self.rng.random((batch, 1, 1)) < chance)

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values[..., None], dtype=torch.float32).to(self.device, non_blocking=True)

    def _mixed(self, weights: np.ndarray, apertures: Tensor) -> Tensor:
        mix = torch.tensor(weights, dtype=apertures.dtype).to(self.device, non_blocking=True)
        return (mix @ apertures.flatten(2)).unflatten(2, apertures.shape[2:])


def _power(images: Tensor) -> Tensor:
    return images.real.square() + images.imag.square()
