"""Test-time training of `edge`: its band filter from the frames' spectra, then gradient steps with no clean label.

The steps use recorrupted pairs. With n a fresh draw of the noise that the apertures' differences reveal, the noise of
X + a n is uncorrelated with that of X - n / a. So aiming from one at the other has the gradient that the noise-free
frame would give, and tissue that differs between apertures is not taken for noise.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from usct_edge.training.a2a.data.smoothing import smoothed
from usct_edge.training.a2a.data.survey import Survey, band_taps
from usct_edge.training.a2a.data.tiles import held_out
from usct_edge.training.a2a.models.edge import TAPS, EdgeA2A, Estimate, Reading, enlarged

MARGIN = TAPS // 2  # of a crop, where the filter reads past its edge
ADDED = 0.5  # a, above
CROP, CROPS, JUDGED_CROPS = 96, 4, 12
TAPS_RATE, HEAD_RATE = 2e-3, 5e-3
ROUND, PATIENCE, MOST_ROUNDS = 8, 2, 8  # steps between looks at the held-out pixels; rounds with no gain; rounds


class Pairs(NamedTuple):
    """Crops, each twice: with n and with -n, which cancels most of the noise in the gradient."""

    given: Tensor  # (crop, 3, H, W, 2), the mixtures
    wanted: Tensor  # (crop, H, W, 2), the compound
    weights: Tensor  # (crop, H, W)


class Recorrupter:
    def __init__(self, surveys: Sequence[Survey]) -> None:
        self.frames = []
        for survey in surveys:
            # By inverse local power, so that faint tissue counts as much as bright, and what is dimmed counts less.
            weights = survey.kept / smoothed(survey.mixed[0].abs().square(), [6, 6]).clamp(min=1e-12)
            unseen = held_out(survey.mixed)
            self.frames.append((survey, survey.fresh_noise(5), torch.stack([weights * ~unseen, weights * unseen])))

    def draw(self, count: int, unseen: bool) -> Pairs:
        crops = []
        for _ in range(count):
            survey, noises, weights = self.frames[int(torch.randint(len(self.frames), ()))]
            starts = (int(torch.randint(max(1, size - CROP + 1), ())) for size in weights.shape[1:])
            crop: Any = (..., *(slice(start, start + CROP) for start in starts))
            turns = torch.randn(survey.distinct, len(noises), dtype=noises.dtype).to(noises.device)
            noise = torch.einsum("an,nzx->azx", torch.linalg.qr(turns.T).Q.T, noises[crop])[[0, 1, -1]]
            mixed = survey.mixed[crop]
            crops += [(mixed + ADDED * n, mixed[0] - n[0] / ADDED, weights[int(unseen)][crop]) for n in (noise, -noise)]
        given, wanted, weights = map(torch.stack, zip(*crops, strict=True))
        return Pairs(torch.view_as_real(given), torch.view_as_real(wanted), weights)


def errors(network: EdgeA2A, pairs: Pairs) -> tuple[Tensor, Reading]:
    """For each pair of crops, the least-error image's squared error over the local power, plus a constant."""
    inside = network.band(pairs.given.flatten(0, 1)).reshape(pairs.given.shape)
    reading = network.read(inside.detach(), pairs.given)
    shares = torch.cat([reading.estimate.signal, reading.estimate.outside], 1).sigmoid()
    signal, outside = enlarged(shares, *pairs.weights.shape[1:])[..., None].unbind(1)
    image = signal * torch.lerp(inside[:, 0], pairs.given[:, 0], outside)
    squares = (image - pairs.wanted).square().sum(3) * pairs.weights
    return squares[:, MARGIN:-MARGIN, MARGIN:-MARGIN].reshape(len(image) // 2, -1).mean(1), reading


class Best:
    """The weights that have done best on held-out pixels. Others must beat them by more than chance would."""

    def __init__(self, network: EdgeA2A, unseen: Pairs) -> None:
        self.network, self.unseen = network, unseen
        self.errors, self.weights, self.step = self._errors(), copy.deepcopy(network.state_dict()), 0

    def consider(self, step: int) -> None:
        change = (now := self._errors()) - self.errors
        if change.mean() + change.std() / len(change) ** 0.5 < 0:
            self.errors, self.weights, self.step = now, copy.deepcopy(self.network.state_dict()), step

    def restore(self) -> None:
        self.network.load_state_dict(self.weights)

    @torch.no_grad()
    def _errors(self) -> Tensor:
        return errors(self.network, self.unseen)[0]


def fit_edge(network: EdgeA2A, surveys: Sequence[Survey]) -> int:
    """Leaves the network as it was when it did best on the held-out pixels. Returns the steps taken to get there.

    The taps learn, and the gain outside their band. One frame is too little to teach the rest what tissue is: it then
    loses more than it gains.
    """
    data = Recorrupter(surveys)
    best = Best(network, data.draw(JUDGED_CROPS, unseen=True))
    network.taps.data = band_taps(surveys)
    best.consider(0)
    best.restore()

    network.anatomy.requires_grad_(False)
    head = list(network.anatomy.head[-1].requires_grad_().parameters())
    optimizer = torch.optim.Adam([{"params": [network.taps], "lr": TAPS_RATE}, {"params": head, "lr": HEAD_RATE}])
    others = torch.tensor([name != "outside" for name in Estimate._fields], device=network.taps.device)
    for step in range(1, MOST_ROUNDS * ROUND + 1):
        optimizer.zero_grad()
        errors(network, data.draw(CROPS, unseen=False))[0].mean().backward()
        for weights in head:
            assert weights.grad is not None
            weights.grad[others] = 0
        optimizer.step()
        if step % ROUND == 0:
            best.consider(step)
        if step - best.step >= PATIENCE * ROUND:
            break
    best.restore()
    network.requires_grad_()
    return best.step
