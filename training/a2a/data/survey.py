"""Estimating a probe's noise over space and frequency from one frame, with no clean label."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from usct_edge.training.a2a.data import passband
from usct_edge.training.a2a.data.smoothing import smoothed
from usct_edge.training.a2a.data.tiles import held_out
from usct_edge.training.a2a.models.edge import EdgeA2A, enlarged, mixtures


class Survey(NamedTuple):
    """One frame's estimated noise map, and its signal and noise spectra."""

    mixed: Tensor  # (3, H, W) complex, the frame's mixtures
    distinct: int  # the number of distinct mixtures: 2 for two sub-apertures, and otherwise 3
    noise_power: Tensor  # (H, W), in one sub-aperture
    kept: Tensor  # (H, W), the fraction of the power that the network passes
    signal: Tensor  # (PATCH, PATCH), the power spectrum of the compound's signal
    noise: Tensor  # (PATCH, PATCH), the power spectrum of the compound's noise

    def fresh_noise(self, count: int) -> Tensor:
        """Return `count` independent draws of one sub-aperture's noise, as complex (count, H, W)."""
        shape = self.noise_power.shape
        wrapped = F.pad(self.noise[None, None], (0, 1, 0, 1), "circular")
        spectrum = F.interpolate(wrapped, (shape[0] + 1, shape[1] + 1), mode="bilinear", align_corners=True)[
            0, 0, :-1, :-1
        ]
        white = torch.randn(count, *shape, dtype=self.mixed.dtype, device=self.mixed.device)
        return torch.fft.ifft2(white * (spectrum / spectrum.mean()).sqrt(), norm="ortho") * self.noise_power.sqrt()


@torch.no_grad()
def survey(network: EdgeA2A, frame: Tensor) -> Survey:
    """Estimate the signal and noise of a frame (N, H, W, 2), which must have no dead sub-aperture."""
    mixed = torch.view_as_complex((mixtures(len(frame), frame.device) @ frame.flatten(1)).reshape(3, *frame.shape[1:]))
    spectra = passband.spectra(mixed[: len(frame)])
    in_view = frame.any(3).any(0)
    # The network estimates noise far better with the right band filter, so a first pass designs that filter.
    network = copy.deepcopy(network)
    network.taps.data = band_taps([_survey_pass(network, mixed, spectra, in_view)])
    return _survey_pass(network, mixed, spectra, in_view)


def band_taps(surveys: Sequence[Survey]) -> Tensor:
    """Return the Wiener filter for the surveys' mean spectra, as taps (2, TAPS // 2 + 1, 2) for `EdgeA2A.taps`."""
    signal, noise = (
        torch.stack([getattr(each, name) for each in surveys]).mean(0, True) for name in ("signal", "noise")
    )
    return torch.view_as_real(passband.taps_of(passband.responses(signal, signal + noise)[0])).clone()


def _survey_pass(network: EdgeA2A, mixed: Tensor, spectra: Tensor, in_view: Tensor) -> Survey:
    pairs = torch.view_as_real(mixed)
    height, width = in_view.shape
    reading = network.read(network.band(pairs)[None], pairs[None])
    # Electronic noise varies with depth and little else, so smoothing removes tissue structure from its estimate.
    noise_power = enlarged(network.noise_power(reading), height, width, 8.0)[0, 0] * in_view
    noise_power, coverage = smoothed(torch.stack([noise_power, in_view.float()]), [height / 16, width / 2])
    noise_power = noise_power / coverage.clamp(min=1e-6) * in_view
    share = enlarged(reading.estimate.signal.sigmoid(), height, width)[0, 0] * in_view
    kept = enlarged(torch.add(*network.gains(reading.estimate)), height, width)[0, 0].square() * in_view
    # Patches are weighted by their signal fraction, not by their brightness. Those that cross a sector's edge get
    # almost no weight, because the edge would smear the spectrum.
    signal_fraction, usable, expected_noise = passband.patches(
        torch.stack([share, (in_view & ~held_out(mixed)).float(), noise_power])
    ).mean((2, 3))
    weights = signal_fraction * (usable / usable.max()) ** 30 / spectra[0].abs().square().mean((1, 2)).clamp(min=1e-12)
    weights = weights / weights.sum()
    total, noise = _total_and_noise(spectra * weights.sqrt()[:, None, None])
    noise = _clip_peaks(noise, 1.2 * (expected_noise * weights).sum())
    scale = total.mean()
    return Survey(
        mixed, len(spectra), noise_power, kept, (total - noise).clamp(min=1e-3 * total) / scale, noise / scale
    )


def _total_and_noise(spectra: Tensor) -> Tensor:
    """Return the total and noise power spectra (2, PATCH, PATCH) from spectra (mixture, patch, PATCH, PATCH).

    At one frequency, all sub-apertures see the same scatterers, so the smallest eigenvalue of their covariance is
    noise. Its eigenvector is found on one half of the patches and its power is measured on the other half, because
    using the same patches for both would bias the estimate low.
    """
    covariances = torch.stack(
        [torch.einsum("apzx,bpzx->zxab", half, half.conj()) for half in spectra.tensor_split(2, 1)]
    )
    noise_vectors = torch.linalg.eigh(covariances.cpu()).eigenvectors[..., 0].to(spectra.device).flip(0)
    noise = torch.einsum("hzxa,hzxab,hzxb->zx", noise_vectors.conj(), covariances, noise_vectors).real
    total = covariances[..., 0, 0].real.sum(0)
    both = torch.stack([total, noise]).clamp(min=1e-9 * total.mean())
    return F.avg_pool2d(F.pad(both, (1, 1, 1, 1), "circular"), 3, 1)


def _clip_peaks(spectrum: Tensor, mean: Tensor) -> Tensor:
    """Clip the peaks of a noise spectrum until its mean is at most `mean`.

    Grating lobes put signal into every eigenvector, which makes false peaks in the noise estimate.
    """
    ceilings = spectrum.flatten().sort().values
    above = torch.arange(len(ceilings) - 1, -1, -1, device=spectrum.device)
    means = (ceilings.cumsum(0) + ceilings * above) / len(ceilings)
    return spectrum.clamp(max=ceilings[(means[1:] <= mean).sum()])
