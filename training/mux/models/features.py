"""The features that the `edge` model's fixed stages pass to its learned stages."""

from typing import NamedTuple

from torch import Tensor

from usct_edge.training.mux.models.diffraction import TILTS
from usct_edge.training.mux.models.migration import DIPS, SHALLOW_DIPS


class Features(NamedTuple):
    """The inputs of the learned stages.

    The first three are images (batch, probe, band, lag, row, column), with depth measured from each probe's face. In
    the others, the echo paths come first.
    """

    echoes: Tensor
    shallow: Tensor
    diffraction: Tensor
    delays: Tensor  # (batch, path, group, source, pick), in periods
    log_energy: Tensor  # (batch, path, group, source), relative to each shot's direct wave
    coverage: Tensor  # (batch, path, group, 1): the fraction of each group's receivers that are live
    quality: Tensor  # (batch, path, source): each shot's SNR, scaled to about -1 to 1
    weights: Tensor  # (batch, path, source): the attention, scaled to a mean of 1

    def mirrored(self) -> "Features":
        """Return the features of the anatomy with left and right exchanged, if the geometry is symmetric."""
        echoes, shallow, diffraction = (
            image.unflatten(2, (dips, -1)).flip(2, -1).flatten(2, 3)
            for image, dips in zip(self[:3], (DIPS, SHALLOW_DIPS, TILTS), strict=True)
        )
        delays, log_energy, coverage = (values.flip(2, 3) for values in (self.delays, self.log_energy, self.coverage))
        return Features(echoes, shallow, diffraction, delays, log_energy, coverage, *(v.flip(2) for v in self[-2:]))

    def turned_over(self) -> "Features":
        """Return the features of the anatomy with the two probes exchanged."""
        return Features(*(image.flip(1) for image in self[:3]), *(values[:, [1, 0, 3, 2]] for values in self[3:]))
