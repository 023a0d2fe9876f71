"""Whether a denoiser beats the plain compound, on measured data: denoise some transmits, and score against the rest."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from usct_edge.training.a2a.data.smoothing import smoothed
from usct_edge.training.a2a.data.survey import Survey
from usct_edge.training.a2a.data.tiles import held_out

BEYOND_CHANCE = 12  # Noise alone passes this about once in 100,000 times.


@torch.no_grad()
def held_out_gain_db(denoise: Callable[[Tensor], Tensor], frame: Tensor, survey: Survey, apertures: int) -> float:
    """How much better the even apertures' compound foretells the odd ones' once it is denoised, and the reverse.

    Only held-out pixels count, by inverse local power, and both images get their best single gain. The target's own
    noise stays in both errors, so the figure is far smaller than the fall in true error. `denoise` takes and gives
    (`apertures`, H, W, 2). As two apertures leave only one to denoise, it is given copies of the half's compound with
    fresh noise that cancels in their sum.
    """
    iq, errors = torch.view_as_complex(frame), torch.zeros(2, device=frame.device)
    if not _share_tissue(iq[::2].mean(0), iq[1::2].mean(0), survey):
        return 0.0
    for given, other in ((iq[::2], iq[1::2]), (iq[1::2], iq[::2])):
        plain, target = given.mean(0), other.mean(0)
        noise = survey.fresh_noise(apertures) * math.sqrt(apertures / len(given))
        denoised = torch.view_as_complex(
            denoise(torch.view_as_real(plain + noise - noise.mean(0))).mean(0).contiguous()
        )
        power = smoothed(plain.abs().square() + target.abs().square(), [6, 6])
        weights = held_out(frame) * (plain != 0) / power.clamp(min=1e-12)
        for number, image in enumerate((plain, denoised)):
            gain = (weights * image.conj() * target).sum() / (weights * image.abs().square()).sum()
            errors[number] += (weights * (gain * image - target).abs().square()).sum()
    return float(10 * (errors[0] / errors[1]).log10())


def _share_tissue(one: Tensor, other: Tensor, survey: Survey) -> bool:
    """Where the halves have nothing in common, any gain is chance."""
    products = one * other.conj()
    independent = survey.noise.mean().square() / survey.noise.square().mean()  # the share of pixels that are
    # As they are, for a little tissue in much noise; and levelled, for a few bright wires.
    return any(
        each.sum().abs().square() * independent > BEYOND_CHANCE * each.abs().square().sum()
        for each in (products, products / smoothed(products.abs(), [6, 6]).clamp(min=1e-12))
    )
