"""What one frame tells of its probe, with no clean label: where the noise lies, in space and in frequency."""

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
    mixed: Tensor  # (3, H, W) complex, the frame's mixtures
    distinct: int  # of those: two apertures have only two
    noise_power: Tensor  # (H, W), in one aperture
    kept: Tensor  # (H, W), the share of the power that the network delivers
    signal: Tensor  # power spectra of the compound, (PATCH, PATCH)
    noise: Tensor

    def fresh_noise(self, count: int) -> Tensor:
        """(count, H, W) complex: independent draws of the noise in one aperture."""
        shape = self.noise_power.shape
        wrapped = F.pad(self.noise[None, None], (0, 1, 0, 1), "circular")
        spectrum = F.interpolate(wrapped, (shape[0] + 1, shape[1] + 1), mode="bilinear", align_corners=True)[
            0, 0, :-1, :-1
        ]
        white = torch.randn(count, *shape, dtype=self.mixed.dtype, device=self.mixed.device)
        return torch.fft.ifft2(white * (spectrum / spectrum.mean()).sqrt(), norm="ortho") * self.noise_power.sqrt()


@torch.no_grad()
def survey(network: EdgeA2A, frame: Tensor) -> Survey:
    """The frame is (N, H, W, 2), with no dead aperture."""
    mixed = torch.view_as_complex((mixtures(len(frame), frame.device) @ frame.flatten(1)).reshape(3, *frame.shape[1:]))
    spectra, shown = passband.spectra(mixed[: len(frame)]), frame.any(3).any(0)
    # The network reads noise far better through the right band filter, so a first look is taken to find one.
    network = copy.deepcopy(network)
    network.taps.data = band_taps([_look(network, mixed, spectra, shown)])
    return _look(network, mixed, spectra, shown)


def band_taps(surveys: Sequence[Survey]) -> Tensor:
    signal, noise = (
        torch.stack([getattr(each, name) for each in surveys]).mean(0, True) for name in ("signal", "noise")
    )
    return torch.view_as_real(passband.taps_of(passband.responses(signal, signal + noise)[0])).clone()


def _look(network: EdgeA2A, mixed: Tensor, spectra: Tensor, shown: Tensor) -> Survey:
    pairs, (height, width) = torch.view_as_real(mixed), shown.shape
    reading = network.read(network.band(pairs)[None], pairs[None])
    # Electronic noise varies with depth and little else, so what its estimate shows of the tissue is smoothed away.
    noise_power = enlarged(network.noise_power(reading), height, width, 8.0)[0, 0] * shown
    noise_power, cover = smoothed(torch.stack([noise_power, shown.float()]), [height / 16, width / 2])
    noise_power = noise_power / cover.clamp(min=1e-6) * shown
    share = enlarged(reading.estimate.signal.sigmoid(), height, width)[0, 0] * shown
    kept = enlarged(torch.add(*network.gains(reading.estimate)), height, width)[0, 0].square() * shown
    # Patches count by how clear they are, and not by how bright. The edge of a sector would smear a spectrum.
    clear, whole, expected = passband.patches(
        torch.stack([share, (shown & ~held_out(mixed)).float(), noise_power])
    ).mean((2, 3))
    weights = clear * (whole / whole.max()) ** 30 / spectra[0].abs().square().mean((1, 2)).clamp(min=1e-12)
    weights = weights / weights.sum()
    total, noise = _total_and_noise(spectra * weights.sqrt()[:, None, None])
    noise = _capped(noise, 1.2 * (expected * weights).sum())
    scale = total.mean()
    return Survey(
        mixed, len(spectra), noise_power, kept, (total - noise).clamp(min=1e-3 * total) / scale, noise / scale
    )


def _total_and_noise(spectra: Tensor) -> Tensor:
    """At one frequency, all apertures see the same scatterers, so the least eigenvalue of their covariance is noise.

    Its direction is found on some patches and measured on the others, or chance would make it too small.
    """
    halves = torch.stack([torch.einsum("apzx,bpzx->zxab", half, half.conj()) for half in spectra.tensor_split(2, 1)])
    quietest = torch.linalg.eigh(halves.cpu()).eigenvectors[..., 0].to(spectra.device).flip(0)
    noise = torch.einsum("hzxa,hzxab,hzxb->zx", quietest.conj(), halves, quietest).real
    total = halves[..., 0, 0].real.sum(0)
    both = torch.stack([total, noise]).clamp(min=1e-9 * total.mean())
    return F.avg_pool2d(F.pad(both, (1, 1, 1, 1), "circular"), 3, 1)


def _capped(spectrum: Tensor, mean: Tensor) -> Tensor:
    """With its peaks cut down until its mean is no more than this: grating lobes leave no direction quiet."""
    ceilings = spectrum.flatten().sort().values
    above = torch.arange(len(ceilings) - 1, -1, -1, device=spectrum.device)
    means = (ceilings.cumsum(0) + ceilings * above) / len(ceilings)
    return spectrum.clamp(max=ceilings[(means[1:] <= mean).sum()])
