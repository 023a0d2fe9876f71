"""Test-time training as published: shuffled sub-apertures, a swap loss and a contrastive loss, with early stopping."""

from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import trange

from usct_edge.training.a2a.data.tiles import held_out
from usct_edge.training.a2a.models.complex_layers import modulus, padded
from usct_edge.training.a2a.models.paper import WIDTHS, PaperA2A, contrastive_loss, swap_loss

LEARNING_RATE = 1e-3
L2 = 1e-5
# Training stops when the mean contrastive loss of WINDOW steps falls by less than the fraction MIN_FALL.
WINDOW = 25
MIN_FALL = 0.002
MAX_STEPS = 1000


def fit_paper(network: PaperA2A, frames: Sequence[Tensor], learning_rate: float = LEARNING_RATE) -> int:
    """Fit `network` in place to frames (N, H, W, 2), set its output level, and return the number of steps."""
    optimizer = torch.optim.Adam(network.train().parameters(), learning_rate, weight_decay=L2)
    inputs = [network.channels(frame)[0].unflatten(1, (-1, 2)) for frame in frames]
    loss_masks = [padded(~held_out(frame) & frame.any(3).any(0), 2 ** len(WIDTHS[1:])) for frame in frames]
    history: list[Tensor] = []
    for step in trange(MAX_STEPS, desc="Fitting", unit="step", leave=False, disable=None):
        first = torch.randperm(network.apertures)
        while torch.equal(second := torch.randperm(network.apertures), first):
            pass
        pair = torch.cat([inputs[step % len(frames)][:, order] for order in (first, second)]).flatten(1, 2)
        anatomy, noise = network.anatomy(pair), network.noise(pair)
        decoded = network.decoder([a + n for a, n in zip(anatomy, noise, strict=True)])
        contrastive = contrastive_loss(list(map(modulus, anatomy)), list(map(modulus, noise)))
        optimizer.zero_grad()
        (swap_loss(decoded, pair.flip(0), loss_masks[step % len(frames)]) + contrastive).backward()
        optimizer.step()
        history.append(contrastive.detach())
        if len(history) % WINDOW == 0 and len(history) > WINDOW:
            before, now = torch.stack(history[-2 * WINDOW :]).reshape(2, -1).mean(1).tolist()
            if before - now < MIN_FALL * before:
                break
    with torch.no_grad():
        denoised = network.eval()(frames[0])["denoised"].mean(0)
        network.level.mul_((denoised * frames[0].mean(0)).sum() / denoised.square().sum())
    return len(history)
