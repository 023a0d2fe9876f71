"""Pretraining of `edge`'s starting weights, on simulated scenes with noise-free labels."""

import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from usct_edge.training.a2a.data.smoothing import smoothed
from usct_edge.training.a2a.models.edge import MOMENTS, EdgeA2A, enlarged
from usct_edge.training.a2a.simulation.examples import Bank, Examples
from usct_edge.training.shared.layers import fold_batch_norm

LEARNING_RATE = 4e-3
USUAL_SHAPE = 8, 512, 512  # the paper's frame shape, for which a TensorRT plan of these weights is tuned
CROPS = (1, 1), (1, 1), (1, 5 / 6), (5 / 6, 1), (2 / 3, 5 / 6), (1 / 2, 1 / 2), (1 / 4, 1 / 3)  # scene fractions
# Making an example costs twice as much as training on it, so examples are cached and reused.
REUSE = 6  # training steps per new batch
KEPT_BATCHES = 200  # the size of the cache


@torch.no_grad()
def summarised(network: EdgeA2A, examples: Examples) -> Tensor:
    """Return the network's moments, followed by the maps that `losses` needs, as (batch, channel, H / 2, W / 2).

    Half resolution is enough for the losses, because the gains vary slowly.
    """
    whole, inside, clean, tissue, noise = examples
    in_band = inside[:, 0]
    in_view = noise > 0
    removed = whole[:, 0] - in_band
    pairs = (
        (in_band, in_band),
        (in_band, removed),
        (removed, removed),
        (in_band, clean),
        (removed, clean),
        (clean, clean),
    )
    maps = torch.stack(
        [*(a.real * b.real + a.imag * b.imag for a, b in pairs), tissue, noise, torch.ones_like(noise)], 1
    )
    moments = network.moments(torch.view_as_real(inside), torch.view_as_real(whole))
    return torch.cat([moments, F.avg_pool2d(maps * in_view[:, None], 2, ceil_mode=True)], 1)


def losses(network: EdgeA2A, summary: Tensor) -> Tensor:
    """Return the four losses (4,) for a batch from `summarised`.

    They measure the minimum-MSE image's error, the output image's level, the output image's error, and the noise map's
    error. All are logarithms of local power, so that a faint lesion counts as much as a bright wall.
    """
    in_band, cross, removed, in_band_clean, removed_clean, clean, tissue, noise, in_view = summary[:, MOMENTS:].unbind(
        1
    )
    rows, columns = in_view.shape[1:]
    with torch.autocast(summary.device.type, torch.bfloat16, summary.is_cuda):
        reading = network.interpret(summary[:, :MOMENTS])
    signal, level, outside = (logits[:, 0, :rows, :columns].sigmoid() for logits in reading.estimate)
    power = in_band + outside * (2 * cross + outside * removed)
    correlation = in_band_clean + outside * removed_clean
    powers = [
        signal * (signal * power - 2 * correlation) + clean,
        level * power,
        tissue * clean,
        level * power - 2 * (level * tissue + 1e-8).sqrt() * correlation + tissue * clean,
        power.detach(),
    ]
    error, output_power, target_power, output_error, ungained_power = smoothed(torch.stack(powers), [1.2, 1.2]).clamp(
        min=0
    )
    floor = 0.002 * ungained_power + 1e-12
    log_ratio = ((output_power + floor) / (target_power + floor)).log()
    dimmed = (log_ratio < 0) * ((target_power / (ungained_power + 1e-12) - 0.15) / 0.2).clamp(0, 1)
    estimated = enlarged(network.noise_power(reading), rows, columns, 4.0)[:, 0]
    terms = [
        (error + floor + 0.02 * noise).log(),
        # Dimming tissue is the worse error. The squared term makes an uncertain network choose an intermediate gain,
        # where it would otherwise flip between extremes.
        (0.5 * log_ratio.abs() + 0.15 * log_ratio.square()) * (1 + 3 * dimmed),
        (output_error + floor + 0.05 * noise).log() * 0.3,
        ((estimated + floor.detach()) / (noise + floor.detach())).log().abs() * 0.3,
    ]
    return (torch.stack(terms) * (in_view == 1)).mean((1, 2, 3))


def pretrain(bank: Bank, seconds: float, batch: int, most_steps: int | None = None) -> tuple[EdgeA2A, int]:
    """Train for `seconds`, or for `most_steps` if that is given. Return the network, and the steps that it took."""
    torch.backends.cudnn.benchmark = True
    network = EdgeA2A(batch_norm=True).to(bank.device).train()
    rng = bank.rng
    network.anatomy.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    first = summarised(network, bank.draw(batch))
    cache = first.new_empty(KEPT_BATCHES, *first.shape)
    loss_sums = first.new_zeros(5)  # the four losses since the last report, then the number of steps
    began = time.monotonic()
    steps = 0
    reports = 1
    while (progress := steps / most_steps if most_steps else (time.monotonic() - began) / seconds) < 1:
        if steps % REUSE == 0:
            cache[steps // REUSE % KEPT_BATCHES] = summarised(network, bank.draw(batch))
        chosen = torch.randint(min(steps // REUSE + 1, KEPT_BATCHES) * batch, (batch,), device=bank.device)
        summary = _random_crop(cache.flatten(0, 1), CROPS[steps % len(CROPS)], rng)[chosen]
        terms = losses(network, summary.flip([axis for axis, chance in ((2, 0.2), (3, 0.5)) if rng.random() < chance]))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (steps + 1) / 100, 1.5 * (1 - progress))
        optimizer.zero_grad()
        terms.sum().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        steps = steps + 1
        loss_sums = loss_sums + F.pad(terms.detach(), (0, 1), value=1)
        if progress * 10 > reports:
            tqdm.write(f"step {steps}: losses {(loss_sums[:4] / loss_sums[4]).numpy(force=True).round(4)}", sys.stderr)
            loss_sums = torch.zeros_like(loss_sums)
            reports = reports + 1
    fold_batch_norm(network)
    return network.cpu(), steps


def _random_crop(images: Tensor, shares: tuple[float, float], rng: np.random.Generator) -> Tensor:
    for axis, share in zip((2, 3), shares, strict=True):
        length = round(share * images.shape[axis])
        images = images.narrow(axis, int(rng.integers(images.shape[axis] - length + 1)), length)
    return images
