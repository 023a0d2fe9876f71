"""The `edge` denoiser: a zero-phase band filter, and real gains that a small U-Net predicts from local statistics.

Every sub-aperture gets the same filter and the same gains, so the phases between them do not change. The U-Net sees
only power ratios of three mixtures of the sub-apertures, so its weights depend on neither the overall gain nor the
number of sub-apertures.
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
WIDTHS = NARROW, NARROW, WIDE, WIDE, WIDE  # channels per level, from 1/2 to 1/32 of the frame's resolution
MOMENTS = 9
FEATURES = 8
FLOOR = 1e-9  # the lowest power, as a fraction of the frame's mean power
# These are the only weights that a fit changes, by their names in a `frozen` network.
ADAPTABLE = "kernels.0", "kernels.1", "anatomy.head.2.weight", "anatomy.head.2.bias"


class Tuning(NamedTuple):
    """The constants that turn the network's estimate into gains. A checkpoint stores its own."""

    least_gain: float = 0.1
    sharpness: float = 1.25  # The network is underconfident, so its tissue logit is multiplied by this.
    # Clutter is attenuated further only where the signal fraction exceeds the tissue fraction times this.
    clutter_slack: float = 1.1


def mixtures(apertures: int, device: torch.device | None = None) -> Tensor:
    """Return the unit-norm weights (3, apertures) of three mixtures of the sub-apertures.

    The mixtures are the compound, the slowest change across the sub-apertures, and the fastest. Noise is equally strong
    in all three. Tissue is mostly in the first, and side lobes and motion are mostly in the second.
    """
    place = torch.arange(apertures, device=device, dtype=torch.float32)
    last = place.amax(0)  # TensorRT leaves a negative index undefined on an axis whose length varies.
    turn = math.pi * (place + 0.5) / (last + 1)
    rows = torch.stack([torch.ones_like(turn), turn.cos(), (turn * last).cos()])
    return rows / rows.square().sum(1, keepdim=True).sqrt()


class Estimate(NamedTuple):
    """The U-Net's outputs, as logits at half resolution. Each is (batch, 1, H / 2, W / 2)."""

    signal: Tensor  # the fraction of the local power that is not noise
    tissue: Tensor  # the fraction that is neither noise nor clutter
    outside: Tensor  # the gain for the out-of-band part, which the band filter removes


def enlarged(maps: Tensor, height: int, width: int, factor: float = 2.0) -> Tensor:
    """Upsample maps (batch, channel, h, w) bilinearly by `factor`, and crop them to `height` x `width`."""
    return F.interpolate(maps, scale_factor=factor, mode="bilinear").narrow(2, 0, height).narrow(3, 0, width)


class Moments(nn.Module):
    """Second moments over 2 x 2 pixels, written as sums of squared linear forms so that fixed convolutions give them.

    The moments are the in-band powers of the three mixtures, the out-of-band powers of the compound and the fast
    mixture, and the real and imaginary parts of the compound times the conjugates of the other two mixtures.
    """

    def __init__(self) -> None:
        super().__init__()
        y, slow, fast = torch.eye(6).reshape(3, 2, 6)  # Each selects one mixture's I and Q. y is the compound.
        blank = 0 * y  # ONNX Runtime takes twice as long over 14 channels as over 16.
        turned = (z for other in (slow, fast) for z in (other, torch.stack([-other[1], other[0]])))
        self.forms = nn.Buffer(
            torch.cat([y, slow, fast, *(y + z for z in turned), blank]).reshape(-1, 3, 1, 2), persistent=False
        )
        inside, outside = torch.zeros(MOMENTS, 8), torch.zeros(MOMENTS, 3)
        inside[:3, :3] = torch.eye(3)
        outside[3, 0] = 1
        outside[4, 2] = 1
        for row, other in ((5, 1), (6, 1), (7, 2), (8, 2)):
            inside[row, row - 2] = 0.5
            inside[row, [0, other]] = -0.5
        self.inside = nn.Buffer(
            inside.repeat_interleave(2, 1)[..., None, None].repeat(1, 1, 2, 2) / 4, persistent=False
        )
        self.outside = nn.Buffer(outside[..., None, None].repeat(1, 1, 2, 4) / 4, persistent=False)

    def forward(self, inside: Tensor, whole: Tensor) -> Tensor:
        """Return the moments (batch, MOMENTS, H / 2, W / 2), with odd sizes rounded up.

        `inside` and `whole` are the mixtures (batch, 3, H, W, 2), with and without the band filter.
        """
        forms = F.conv2d(inside.flatten(3), self.forms, stride=(1, 2))
        removed = (whole - inside).flatten(3)
        in_band = F.conv2d(F.pad(forms * forms, (0, 1, 0, 1)), self.inside, stride=2)
        return in_band + F.conv2d(F.pad(removed * removed, (0, 2, 0, 1)), self.outside, stride=(2, 4))


def ratios(moments: Tensor, usual: Tensor) -> Tensor:
    """Convert moments (batch, MOMENTS, h, w) to the U-Net's input features (batch, FEATURES, h, w).

    The features are the log power of the compound (y), its log ratios to the other powers, and its coherence with the
    other mixtures. `usual` is the whole frame's power ratio of the slow mixture to the compound. That ratio is higher
    in clutter than in tissue.
    """
    y, slow, fast, y_outside, fast_outside = moments[:, :5].clamp(min=FLOOR).split(1, 1)
    cross = moments[:, 5:].square().split(1, 1)
    focus = y / slow
    y_outside, fast_outside = y_outside + 1e-4 * y, fast_outside + 1e-4 * y
    logs = torch.cat([y, focus, y / fast, y_outside / y, y_outside / fast_outside, focus * usual], 1).log() / 3
    coherence = torch.cat([(cross[0] + cross[1]) / (y * slow), (cross[2] + cross[3]) / (y * fast)], 1)
    return torch.cat([logs, 3 * coherence.clamp(max=1)], 1)


class Anatomy(nn.Module):
    """The U-Net that estimates the signal and tissue fractions and the out-of-band gain.

    Each level gets features from the moments averaged at its own scale, because averaging their logarithms would make
    poorer use of the independent samples.
    """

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
        """Return the logits (batch, 3, h, w) at the finest level's size, and the feature pyramid.

        `features` holds the `ratios` of each level, finest first, and then those of the whole frame. The pyramid holds
        each level's encoding, and then the decoder's features at 1/8 of the frame's resolution.
        """
        pyramid = [self.first(features[0])]
        for down, feed, encode, level in zip(self.down, self.feed, self.encode, features[1:-1], strict=True):
            pyramid.append(encode(down(pyramid[-1]) + feed(level)))
        # The coherence of the frame's bright parts shows how reliable a low coherence is as a cue elsewhere.
        overall = self.overall(torch.cat([pyramid[-1].mean((2, 3), keepdim=True), features[-1]], 1))
        x = pyramid[-1]
        for decode, skip, bias in zip(self.decode, pyramid[3:1:-1], overall.chunk(2, 1), strict=True):
            x = decode(_doubled(x + bias) + skip)
        quarter = self.quarter(_doubled(self.narrow(x)) + pyramid[1])
        return self.head(_doubled(quarter) + pyramid[0]), [*pyramid, x]


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")


class Reading(NamedTuple):
    """The network's estimate for a batch, with the intermediate values that `noise_power` needs."""

    estimate: Estimate
    power: Tensor  # (batch, 1, 1, 1), the mixtures' mean power
    pyramid: list[Tensor]  # the U-Net's feature pyramid
    fast: Tensor  # the fast mixture's power at 1/8 resolution, in units of `power`


class EdgeA2A(nn.Module):
    """The `edge` denoiser. Only pretraining needs `batch_norm`, which it folds into the weights when it ends."""

    apertures = None  # The network accepts any number of sub-apertures.

    def __init__(self, batch_norm: bool = False, tuning: Tuning | None = None) -> None:
        super().__init__()
        self.tuning = tuning or Tuning()
        self.taps = nn.Parameter(torch.zeros(2, TAPS // 2 + 1, 2))  # (axial and lateral, centre outwards, re and im)
        self.taps.data[:, 0, 0] = 1
        self.moments = Moments()
        self.anatomy = Anatomy()
        self.noise_head = nn.Conv2d(WIDE, 1, 1)  # for fitting only
        self.kernels = nn.ParameterList()  # The convolution kernels made from `taps`. It is empty until `frozen`.
        if not batch_norm:
            fold_batch_norm(self)

    def forward(self, iq: Tensor) -> dict[str, Tensor]:
        """Denoise IQ (N, H, W, 2). Return `denoised`, of the same shape, and the frame's mean `power` (1,).

        The runtime uses `power` to check that the frame's scale is within range.
        """
        apertures, height, width, _ = iq.shape
        inside = self.band(iq)
        mix = mixtures(apertures, iq.device)
        # The slow mixture is needed only in band, so its row here detects the pixels where all sub-apertures are zero.
        # That row's weights have irrational ratios, so that nonzero samples do not cancel.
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
        """Apply the band filter to IQ (image, H, W, 2), and return the same shape."""
        return band_filter(iq, *(self.kernels or self._kernels()))

    def frozen(self) -> "EdgeA2A":
        """Return a copy with exactly the weights of the exported graph: kernels instead of taps, and no noise head."""
        network = copy.deepcopy(self)
        network.kernels.extend(kernel.detach() for kernel in self._kernels())
        del network.taps, network.noise_head
        return network

    @torch.no_grad()
    def thaw(self, adaptable: Mapping[str, Tensor]) -> None:
        """Load the ADAPTABLE weights of a `frozen` network into this trainable one."""
        down, across, weight, bias = (adaptable[name] for name in ADAPTABLE)
        self.taps.zero_()
        self.taps[0, :, 0], self.taps[1] = (taps[TAPS // 2 :] for taps in kernel_taps(down, across))
        self.anatomy.head[-1].load_state_dict({"weight": weight, "bias": bias})

    def _kernels(self) -> list[Tensor]:
        """Return the band filter's kernels. The taps are made conjugate-symmetric, so the filter has zero phase."""
        conjugate = self.taps * self.taps.new_tensor([1, -1])
        centre = (self.taps + conjugate)[:, :1] / 2
        axial, lateral = torch.cat([conjugate[:, 1:].flip(1), centre, self.taps[:, 1:]], 1)
        return band_kernels(axial[:, 0], lateral)  # Complex axial taps would slow a frame by a seventh.

    def read(self, inside: Tensor, whole: Tensor) -> Reading:
        """Run the U-Net on the mixtures (batch, 3, H, W, 2), with the band filter (`inside`) and without (`whole`)."""
        return self.interpret(self.moments(inside, whole))

    def interpret(self, moments: Tensor) -> Reading:
        """Run the U-Net on moments (batch, MOMENTS, H / 2, W / 2). Its maps are padded to multiples of 16 pixels."""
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
        """Return the power (batch, 1, H / 8, W / 8) of one sub-aperture's electronic noise, excluding clutter."""
        share = (3 * self.noise_head(reading.pyramid[-1]).float()).clamp(-20, 5).exp()
        return share * reading.fast.clamp(min=FLOOR) * reading.power

    def gains(self, estimate: Estimate) -> tuple[Tensor, Tensor]:
        """Return the gains for the band-filtered frame and the unfiltered frame, each shaped like the estimate's maps.

        The square root of the tissue fraction keeps tissue at its true level, whereas the minimum-MSE gain would dim
        it.
        """
        least_gain, sharpness, clutter_slack = self.tuning
        clear = (1 - estimate.signal.sigmoid() + clutter_slack * estimate.tissue.sigmoid()).clamp(max=1)
        share = (sharpness * estimate.tissue).sigmoid() * clear**3
        gain = (least_gain**2 + (1 - least_gain**2) * share).sqrt()
        unfiltered = gain * estimate.outside.sigmoid()
        return gain - unfiltered, unfiltered
