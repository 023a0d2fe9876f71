"""The `edge` denoiser: a zero-phase band filter, and real gains that a small U-Net reads from local statistics.

Every sub-aperture gets the same filter and the same gains, so the phases between them are untouched. The U-Net sees
only ratios of power, of three mixtures of the apertures, so neither overall gain nor their number enters its weights.
"""

import copy
import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usct_edge.training.a2a.models.complex_layers import band_filter, band_kernels, kernel_taps, padded
from usct_edge.training.shared.layers import Residual, convolution, fold_batch_norm

TAPS = 11
NARROW, WIDE = 16, 32
WIDTHS = NARROW, NARROW, WIDE, WIDE, WIDE  # from a half of the frame's resolution to a 32nd
MOMENTS, FEATURES = 9, 8
FLOOR = 1e-9  # of the frame's mean power
# All that a fit changes, in a `frozen` network.
ADAPTABLE = "kernels.0", "kernels.1", "anatomy.head.2.weight", "anatomy.head.2.bias"


class Tuning(NamedTuple):
    """The constants that turn the network's estimate into gains. A checkpoint stores its own."""

    least_gain: float = 0.1
    sharpness: float = 1.25  # The network hedges, so the logit of the tissue's share is multiplied by this.
    clutter_slack: float = 1.1  # Clutter is dimmed further only where it passes the tissue's share times this.


def mixtures(apertures: int, device: torch.device | None = None) -> Tensor:
    """(3, apertures), of unit length: the compound, the slowest change across the apertures, and the fastest.

    Noise is equally strong in all three. Tissue is mostly in the first, and side lobes and motion in the second.
    """
    place = torch.arange(apertures, device=device, dtype=torch.float32)
    last = place.amax(0)  # TensorRT leaves a negative index undefined on an axis whose length varies.
    turn = math.pi * (place + 0.5) / (last + 1)
    rows = torch.stack([torch.ones_like(turn), turn.cos(), (turn * last).cos()])
    return rows / rows.square().sum(1, keepdim=True).sqrt()


class Estimate(NamedTuple):
    """Logits at half resolution, each (batch, 1, H / 2, W / 2)."""

    signal: Tensor  # the share of the local power that is not noise
    tissue: Tensor  # the share that is neither noise nor clutter
    outside: Tensor  # how much to keep of what the band filter removed


def enlarged(maps: Tensor, height: int, width: int, factor: float = 2.0) -> Tensor:
    return F.interpolate(maps, scale_factor=factor, mode="bilinear").narrow(2, 0, height).narrow(3, 0, width)


class Moments(nn.Module):
    """Second moments over 2 x 2 pixels, as sums of squares of linear forms, so that fixed convolutions do the work.

    They are the powers of the three mixtures in band, those of the compound and the fast one outside it, and the real
    and imaginary parts of the compound times the conjugates of the other two.
    """

    def __init__(self) -> None:
        super().__init__()
        y, slow, fast = torch.eye(6).reshape(3, 2, 6)  # each as its two parts
        blank = 0 * y  # ONNX Runtime takes twice as long over 14 channels as over 16.
        turned = (z for other in (slow, fast) for z in (other, torch.stack([-other[1], other[0]])))
        self.forms = nn.Buffer(
            torch.cat([y, slow, fast, *(y + z for z in turned), blank]).reshape(-1, 3, 1, 2), persistent=False
        )
        inside, outside = torch.zeros(MOMENTS, 8), torch.zeros(MOMENTS, 3)
        inside[:3, :3], outside[3, 0], outside[4, 2] = torch.eye(3), 1, 1
        for row, other in ((5, 1), (6, 1), (7, 2), (8, 2)):
            inside[row, row - 2], inside[row, [0, other]] = 0.5, -0.5
        self.inside = nn.Buffer(
            inside.repeat_interleave(2, 1)[..., None, None].repeat(1, 1, 2, 2) / 4, persistent=False
        )
        self.outside = nn.Buffer(outside[..., None, None].repeat(1, 1, 2, 4) / 4, persistent=False)

    def forward(self, inside: Tensor, whole: Tensor) -> Tensor:
        """From two (batch, 3, H, W, 2) to (batch, MOMENTS, H / 2, W / 2), with odd sizes rounded up."""
        forms, removed = F.conv2d(inside.flatten(3), self.forms, stride=(1, 2)), (whole - inside).flatten(3)
        in_band = F.conv2d(F.pad(forms * forms, (0, 1, 0, 1)), self.inside, stride=2)
        return in_band + F.conv2d(F.pad(removed * removed, (0, 2, 0, 1)), self.outside, stride=(2, 4))


def ratios(moments: Tensor, usual: Tensor) -> Tensor:
    """(batch, FEATURES, ...): the compound's level, its ratios to the other powers, and its coherence with them.

    `usual` is the whole frame's ratio of the slow mixture to the compound. Clutter has a higher one than tissue.
    """
    y, slow, fast, y_outside, fast_outside = moments[:, :5].clamp(min=FLOOR).split(1, 1)
    cross, focus = moments[:, 5:].square().split(1, 1), y / slow
    y_outside, fast_outside = y_outside + 1e-4 * y, fast_outside + 1e-4 * y
    logs = torch.cat([y, focus, y / fast, y_outside / y, y_outside / fast_outside, focus * usual], 1).log() / 3
    coherence = torch.cat([(cross[0] + cross[1]) / (y * slow), (cross[2] + cross[3]) / (y * fast)], 1)
    return torch.cat([logs, 3 * coherence.clamp(max=1)], 1)


class Anatomy(nn.Module):
    """The U-Net. Each level is fed the moments averaged at its own scale, as a mean of logs would waste looks."""

    def __init__(self) -> None:
        super().__init__()
        self.first = convolution(FEATURES, NARROW)
        self.down = nn.ModuleList(convolution(fine, coarse, 2) for fine, coarse in pairwise(WIDTHS))
        self.feed = nn.ModuleList(nn.Conv2d(FEATURES, width, 1) for width in WIDTHS[1:])
        self.encode = nn.ModuleList([convolution(NARROW, NARROW), *map(Residual, WIDTHS[2:])])
        self.overall = nn.Sequential(nn.Conv2d(WIDE + FEATURES, WIDE, 1), nn.ReLU(), nn.Conv2d(WIDE, 2 * WIDE, 1))
        self.decode = nn.ModuleList([Residual(WIDE), Residual(WIDE)])
        self.narrow = nn.Conv2d(WIDE, NARROW, 1)
        self.quarter = convolution(NARROW, NARROW)
        self.head = nn.Sequential(nn.Conv2d(NARROW, NARROW, 1), nn.ReLU(), nn.Conv2d(NARROW, 3, 1))

    def forward(self, features: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The head's logits, and the pyramid of encodings, whose last entry is decoded to an eighth of the size."""
        pyramid = [self.first(features[0])]
        for down, feed, encode, level in zip(self.down, self.feed, self.encode, features[1:-1], strict=True):
            pyramid.append(encode(down(pyramid[-1]) + feed(level)))
        # Whether the frame's bright parts are coherent at all tells how far incoherence can be trusted.
        overall = self.overall(torch.cat([pyramid[-1].mean((2, 3), keepdim=True), features[-1]], 1))
        x = pyramid[-1]
        for decode, skip, bias in zip(self.decode, pyramid[3:1:-1], overall.chunk(2, 1), strict=True):
            x = decode(_doubled(x + bias) + skip)
        quarter = self.quarter(_doubled(self.narrow(x)) + pyramid[1])
        return self.head(_doubled(quarter) + pyramid[0]), [*pyramid, x]


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")


class Reading(NamedTuple):
    estimate: Estimate
    power: Tensor  # (batch, 1, 1, 1), the mixtures' mean
    pyramid: list[Tensor]
    fast: Tensor  # the fast mixture's power at an eighth of the size, in units of `power`


class EdgeA2A(nn.Module):
    """Only pretraining needs `batch_norm`, and folds it away when it is done."""

    apertures = None  # any number

    def __init__(self, batch_norm: bool = False, tuning: Tuning | None = None) -> None:
        super().__init__()
        self.tuning = tuning or Tuning()
        self.taps = nn.Parameter(torch.zeros(2, TAPS // 2 + 1, 2))  # (axial and lateral, centre outwards, part)
        self.taps.data[:, 0, 0] = 1
        self.moments, self.anatomy = Moments(), Anatomy()
        self.noise_head = nn.Conv2d(WIDE, 1, 1)  # for fitting only
        self.kernels = nn.ParameterList()  # what `taps` come to, once frozen
        if not batch_norm:
            fold_batch_norm(self)

    def forward(self, iq: Tensor) -> dict[str, Tensor]:
        """(N, H, W, 2) to the same, and the `power` by which the runtime knows that its scale is within range."""
        apertures, height, width, _ = iq.shape
        inside, mix = self.band(iq), mixtures(apertures, iq.device)
        # The slow mixture is only read in band. Its place takes weights with no rational ratio, which find zeros.
        whole = torch.stack([mix[0], (mix[1] + math.e).sqrt(), mix[2]]) @ iq.flatten(1)
        whole = whole.reshape(1, 3, height, width, 2)
        reading = self.read((mix @ inside.flatten(1)).reshape(1, 3, height, width, 2), whole)
        filtered, unfiltered = (
            F.interpolate(enlarged(gain, height, width), scale_factor=(1.0, 2.0)).reshape(height, width, 2)
            for gain in self.gains(reading.estimate)
        )
        denoised = filtered * (whole[:, 1] != 0) * inside + unfiltered * iq
        return {"denoised": denoised, "power": reading.power.reshape(1)}

    def band(self, iq: Tensor) -> Tensor:
        return band_filter(iq, *(self.kernels or self._kernels()))

    def frozen(self) -> "EdgeA2A":
        """A copy that holds just what the exported graph does, weight for weight."""
        network = copy.deepcopy(self)
        network.kernels.extend(kernel.detach() for kernel in self._kernels())
        del network.taps, network.noise_head
        return network

    @torch.no_grad()
    def thaw(self, adaptable: Mapping[str, Tensor]) -> None:
        """Take on a `frozen` network's ADAPTABLE weights."""
        down, across, weight, bias = (adaptable[name] for name in ADAPTABLE)
        self.taps.zero_()
        self.taps[0, :, 0], self.taps[1] = (taps[TAPS // 2 :] for taps in kernel_taps(down, across))
        self.anatomy.head[-1].load_state_dict({"weight": weight, "bias": bias})

    def _kernels(self) -> list[Tensor]:
        """Taps that mirror as conjugates have a real response, which shifts no phase."""
        conjugate = self.taps * self.taps.new_tensor([1, -1])
        centre = (self.taps + conjugate)[:, :1] / 2
        axial, lateral = torch.cat([conjugate[:, 1:].flip(1), centre, self.taps[:, 1:]], 1)
        return band_kernels(axial[:, 0], lateral)  # Complex taps down the columns would slow a frame by a seventh.

    def read(self, inside: Tensor, whole: Tensor) -> Reading:
        """From the mixtures (batch, 3, H, W, 2), with the band filter and without."""
        return self.interpret(self.moments(inside, whole))

    def interpret(self, moments: Tensor) -> Reading:
        with torch.autocast(moments.device.type, enabled=False):
            overall = moments.mean((2, 3), keepdim=True)
            power = overall[:, :5].sum(1, keepdim=True) / 3
            levels = [padded(moments / power, 2 ** len(WIDTHS[1:]))]
            for _ in WIDTHS[1:]:
                levels.append(F.avg_pool2d(levels[-1], 2))
            y, slow = (overall[:, :2] / power).clamp(min=FLOOR).split(1, 1)
            features = [ratios(level, slow / y) for level in (*levels, overall / power)]
        logits, pyramid = self.anatomy(features)
        signal, clutter, outside = (3 * logits.float()).split(1, 1)
        fast = levels[2][:, 2:3] + levels[2][:, 4:5]
        return Reading(Estimate(signal, signal + clutter, outside), power, pyramid, fast)

    def noise_power(self, reading: Reading) -> Tensor:
        """(batch, 1, H / 8, W / 8): the electronic noise in one aperture, apart from clutter."""
        share = (3 * self.noise_head(reading.pyramid[-1]).float()).clamp(-20, 5).exp()
        return share * reading.fast.clamp(min=FLOOR) * reading.power

    def gains(self, estimate: Estimate) -> tuple[Tensor, Tensor]:
        """For the filtered frame and the unfiltered one.

        The root of the tissue's share leaves tissue at its true level, where the least-error gain would dim it.
        """
        least_gain, sharpness, clutter_slack = self.tuning
        clear = (1 - estimate.signal.sigmoid() + clutter_slack * estimate.tissue.sigmoid()).clamp(max=1)
        share = (sharpness * estimate.tissue).sigmoid() * clear**3
        gain = (least_gain**2 + (1 - least_gain**2) * share).sqrt()
        unfiltered = gain * estimate.outside.sigmoid()
        return gain - unfiltered, unfiltered
