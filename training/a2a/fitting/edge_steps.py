"""Test-time training of `edge`: a band filter from the frames' spectra, then gradient steps with no clean label.

The steps use recorrupted pairs. Let n be a fresh draw of the noise, as estimated from the differences between
sub-apertures. The noise of X + a n is then uncorrelated with that of X - n / a. Training with the first as input and
the second as target therefore gives the same expected gradient as a noise-free target, and tissue that differs between
sub-apertures is not mistaken for noise.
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

MARGIN = TAPS // 2  # pixels at a crop's border that the loss ignores, as the filter reads past the edge there
NOISE_FACTOR = 0.5  # the factor a in the module's docstring
CROP = 96  # the side of a crop, in pixels
CROPS = 4  # crops per training step
JUDGED_CROPS = 12  # crops for validation
TAPS_LEARNING_RATE = 2e-3
HEAD_LEARNING_RATE = 5e-3
ROUND = 8  # steps between validations on the held-out pixels
PATIENCE = 2  # rounds without improvement before early stopping
MAX_ROUNDS = 8


class Pairs(NamedTuple):
    """A batch of recorrupted pairs. Each crop appears with n and with -n, which cancels most of the gradient noise."""

    given: Tensor  # (crop, 3, H, W, 2), the input mixtures
    wanted: Tensor  # (crop, H, W, 2), the target compound
    weights: Tensor  # (crop, H, W), each pixel's weight in the loss


class Recorrupter:
    """A source of recorrupted pairs, cropped at random from surveyed frames."""

    def __init__(self, surveys: Sequence[Survey]) -> None:
        self.frames = []
        for survey in surveys:
            # Weighting by inverse local power makes faint tissue count as much as bright tissue. Pixels that the
            # network attenuates count less.
            weights = survey.kept / smoothed(survey.mixed[0].abs().square(), [6, 6]).clamp(min=1e-12)
            unseen = held_out(survey.mixed)
            self.frames.append((survey, survey.fresh_noise(5), torch.stack([weights * ~unseen, weights * unseen])))

    def draw(self, count: int, unseen: bool) -> Pairs:
        """Draw `count` crops, each twice. The loss covers the held-out pixels if `unseen`, and otherwise the rest."""
        crops = []
        for _ in range(count):
            survey, noises, weights = self.frames[int(torch.randint(len(self.frames), ()))]
            starts = (int(torch.randint(max(1, size - CROP + 1), ())) for size in weights.shape[1:])
            crop: Any = (..., *(slice(start, start + CROP) for start in starts))
            mixing = torch.randn(survey.distinct, len(noises), dtype=noises.dtype).to(noises.device)
            noise = torch.einsum("an,nzx->azx", torch.linalg.qr(mixing.T).Q.T, noises[crop])[[0, 1, -1]]
            mixed = survey.mixed[crop]
            crops += [
                (mixed + NOISE_FACTOR * n, mixed[0] - n[0] / NOISE_FACTOR, weights[int(unseen)][crop])
                for n in (noise, -noise)
            ]
        given, wanted, weights = map(torch.stack, zip(*crops, strict=True))
        return Pairs(torch.view_as_real(given), torch.view_as_real(wanted), weights)


def errors(network: EdgeA2A, pairs: Pairs) -> tuple[Tensor, Reading]:
    """Return the loss (crops / 2,) of each crop and its twin, and the network's reading.

    The loss is the squared error of the minimum-MSE image, divided by the local power, plus a constant.
    """
    inside = network.band(pairs.given.flatten(0, 1)).reshape(pairs.given.shape)
    reading = network.read(inside.detach(), pairs.given)
    shares = torch.cat([reading.estimate.signal, reading.estimate.outside], 1).sigmoid()
    signal, outside = enlarged(shares, *pairs.weights.shape[1:])[..., None].unbind(1)
    image = signal * torch.lerp(inside[:, 0], pairs.given[:, 0], outside)
    squares = (image - pairs.wanted).square().sum(3) * pairs.weights
    return squares[:, MARGIN:-MARGIN, MARGIN:-MARGIN].reshape(len(image) // 2, -1).mean(1), reading


class Best:
    """The best weights so far on held-out pixels. New weights must beat them by more than one standard error."""

    def __init__(self, network: EdgeA2A, unseen: Pairs) -> None:
        self.network = network
        self.unseen = unseen
        self.errors = self._errors()
        self.weights = copy.deepcopy(network.state_dict())
        self.step = 0

    def consider(self, step: int) -> None:
        """Validate the network's current weights, and keep them and their `step` if they are the new best."""
        change = (current := self._errors()) - self.errors
        if change.mean() + change.std() / len(change) ** 0.5 < 0:
            self.errors = current
            self.weights = copy.deepcopy(self.network.state_dict())
            self.step = step

    def restore(self) -> None:
        """Load the best weights into the network."""
        self.network.load_state_dict(self.weights)

    @torch.no_grad()
    def _errors(self) -> Tensor:
        return errors(self.network, self.unseen)[0]


def fit_edge(network: EdgeA2A, surveys: Sequence[Survey]) -> int:
    """Fit `network` in place, leave it with its best weights on held-out pixels, and return their step number.

    Only the filter taps and the out-of-band gain are trained. One frame is too little data to teach the other layers
    what tissue is, so training them does more harm than good.
    """
    data = Recorrupter(surveys)
    best = Best(network, data.draw(JUDGED_CROPS, unseen=True))
    network.taps.data = band_taps(surveys)
    best.consider(0)
    best.restore()

    network.anatomy.requires_grad_(False)
    head = list(network.anatomy.head[-1].requires_grad_().parameters())
    optimizer = torch.optim.Adam(
        [{"params": [network.taps], "lr": TAPS_LEARNING_RATE}, {"params": head, "lr": HEAD_LEARNING_RATE}]
    )
    frozen_outputs = torch.tensor([name != "outside" for name in Estimate._fields], device=network.taps.device)
    for step in range(1, MAX_ROUNDS * ROUND + 1):
        optimizer.zero_grad()
        errors(network, data.draw(CROPS, unseen=False))[0].mean().backward()
        for weights in head:
            assert weights.grad is not None
            weights.grad[frozen_outputs] = 0
        optimizer.step()
        if step % ROUND == 0:
            best.consider(step)
        if step - best.step >= PATIENCE * ROUND:
            break
    best.restore()
    network.requires_grad_()
    return best.step
