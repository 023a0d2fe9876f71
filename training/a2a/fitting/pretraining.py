"""The weights that `edge` starts from, fitted to simulated scenes whose noise-free answer is known."""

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
USUAL_SHAPE = 8, 512, 512  # the paper's frames, for which a plan of these weights is tuned
CROPS = (1, 1), (1, 1), (1, 5 / 6), (5 / 6, 1), (2 / 3, 5 / 6), (1 / 2, 1 / 2), (1 / 4, 1 / 3)  # shares of a scene
# Making an example costs twice as much as learning from it, so each is kept for a while, and used this often.
REUSE, KEPT_BATCHES = 6, 200


@torch.no_grad()
def summarised(network: EdgeA2A, examples: Examples) -> Tensor:
    """(batch, channel, H / 2, W / 2): the network's moments, then all that the losses need, as gains vary slowly."""
    whole, inside, clean, tissue, noise = examples
    kept, shown = inside[:, 0], noise > 0
    removed = whole[:, 0] - kept
    pairs = (kept, kept), (kept, removed), (removed, removed), (kept, clean), (removed, clean), (clean, clean)
    maps = torch.stack(
        [*(a.real * b.real + a.imag * b.imag for a, b in pairs), tissue, noise, torch.ones_like(noise)], 1
    )
    moments = network.moments(torch.view_as_real(inside), torch.view_as_real(whole))
    return torch.cat([moments, F.avg_pool2d(maps * shown[:, None], 2, ceil_mode=True)], 1)


def losses(network: EdgeA2A, summary: Tensor) -> Tensor:
    """Of the least-error image, the delivered image's level and its error, and the noise map.

    All are logarithms of local power, so that a faint lesion counts as much as a bright wall.
    """
    kept, mixed, removed, kept_clean, removed_clean, clean, tissue, noise, shown = summary[:, MOMENTS:].unbind(1)
    rows, columns = shown.shape[1:]
    with torch.autocast(summary.device.type, torch.bfloat16, summary.is_cuda):
        reading = network.interpret(summary[:, :MOMENTS])
    signal, level, outside = (logits[:, 0, :rows, :columns].sigmoid() for logits in reading.estimate)
    power, agreed = kept + outside * (2 * mixed + outside * removed), kept_clean + outside * removed_clean
    powers = [
        signal * (signal * power - 2 * agreed) + clean,
        level * power,
        tissue * clean,
        level * power - 2 * (level * tissue + 1e-8).sqrt() * agreed + tissue * clean,
        power.detach(),
    ]
    error, got, true, miss, before = smoothed(torch.stack(powers), [1.2, 1.2]).clamp(min=0)
    floor = 0.002 * before + 1e-12
    too_bright = ((got + floor) / (true + floor)).log()
    dimmed = (too_bright < 0) * ((true / (before + 1e-12) - 0.15) / 0.2).clamp(0, 1)
    estimated = enlarged(network.noise_power(reading), rows, columns, 4.0)[:, 0]
    terms = [
        (error + floor + 0.02 * noise).log(),
        # Dimming tissue is the worse fault. The square makes the network hedge, where it would otherwise flip.
        (0.5 * too_bright.abs() + 0.15 * too_bright.square()) * (1 + 3 * dimmed),
        (miss + floor + 0.05 * noise).log() * 0.3,
        ((estimated + floor.detach()) / (noise + floor.detach())).log().abs() * 0.3,
    ]
    return (torch.stack(terms) * (shown == 1)).mean((1, 2, 3))


def pretrain(bank: Bank, seconds: float, batch: int, most_steps: int | None = None) -> tuple[EdgeA2A, int]:
    """Train for `seconds`, or for `most_steps` if that is given. Return the network, and the steps that it took."""
    torch.backends.cudnn.benchmark = True
    network, rng = EdgeA2A(batch_norm=True).to(bank.device).train(), bank.rng
    network.anatomy.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    first = summarised(network, bank.draw(batch))
    kept, recent = first.new_empty(KEPT_BATCHES, *first.shape), first.new_zeros(5)
    began, steps, reports = time.monotonic(), 0, 1
    while (done := steps / most_steps if most_steps else (time.monotonic() - began) / seconds) < 1:
        if steps % REUSE == 0:
            kept[steps // REUSE % KEPT_BATCHES] = summarised(network, bank.draw(batch))
        chosen = torch.randint(min(steps // REUSE + 1, KEPT_BATCHES) * batch, (batch,), device=bank.device)
        summary = _cropped(kept.flatten(0, 1), CROPS[steps % len(CROPS)], rng)[chosen]
        terms = losses(network, summary.flip([axis for axis, chance in ((2, 0.2), (3, 0.5)) if rng.random() < chance]))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (steps + 1) / 100, 1.5 * (1 - done))
        optimizer.zero_grad()
        terms.sum().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        steps, recent = steps + 1, recent + F.pad(terms.detach(), (0, 1), value=1)
        if done * 10 > reports:
            tqdm.write(f"step {steps}: losses {(recent[:4] / recent[4]).numpy(force=True).round(4)}", sys.stderr)
            recent, reports = torch.zeros_like(recent), reports + 1
    fold_batch_norm(network)
    return network.cpu(), steps


def _cropped(images: Tensor, shares: tuple[float, float], rng: np.random.Generator) -> Tensor:
    for axis, share in zip((2, 3), shares, strict=True):
        length = round(share * images.shape[axis])
        images = images.narrow(axis, int(rng.integers(images.shape[axis] - length + 1)), length)
    return images
