"""A speed-of-sound map with its uncertainty, and the measurements that can be read from it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.core.image import Image
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.models.mux.health import Health
from usct_edge.runtime.models.mux.image import map_grid, map_image
from usct_edge.runtime.readers.regions import disc_mask


class RegionSpeed(NamedTuple):
    """The speed-of-sound statistics of one region of a map."""

    mean_m_s: float
    spread_m_s: float  # the standard deviation of its pixels
    uncertainty_m_s: float | None  # the mean over its pixels, because their errors are correlated and do not cancel
    area_mm2: float

    @classmethod
    def of(
        cls, mask: NDArray[np.bool_], sos: NDArray[np.float32], uncertainty: NDArray[np.float32] | None, pixel_mm: float
    ) -> "RegionSpeed":
        """Measure the pixels of a boolean mask. All arrays are (rows, columns), and the maps are in m/s."""
        inside = sos[mask].astype(float)
        mean_uncertainty = None if uncertainty is None else round(float(uncertainty[mask].mean()), 1)
        return cls(
            round(float(inside.mean()), 1),
            round(float(inside.std()), 1),
            mean_uncertainty,
            round(inside.size * pixel_mm**2, 1),
        )

    def __str__(self) -> str:
        within = "" if self.uncertainty_m_s is None else f" +/- {self.uncertainty_m_s:.0f}"
        return (
            f"{self.mean_m_s:.0f}{within} m/s, with a spread of {self.spread_m_s:.0f} m/s over {self.area_mm2:.0f} mm2"
        )


@dataclass(frozen=True)
class Result:
    """The speed-of-sound map of one frame, with its uncertainty, the model's attention and the probes' health."""

    sos: NDArray[np.float32]  # (rows, columns), m/s
    uncertainty_m_s: NDArray[np.float32] | None  # like `sos`; None from a model that was trained before 0.4.0
    health: Health
    attention: NDArray[np.float32]  # (path, source): each path's weights sum to 1
    routing: NDArray[np.float32]  # (path, region, coarse row, coarse column): each cell's weights sum to 1
    latency_ms: float
    geometry: Geometry = field(repr=False)
    colour_range_m_s: tuple[float, float] = field(repr=False)

    @property
    def array(self) -> NDArray[np.float32]:
        """The (rows, columns) speed-of-sound map, in m/s."""
        return self.sos

    def image(self, grid: Grid | None = None) -> Image:
        """Return the map as an image to display. `grid` is ignored, because the geometry sets the map's grid."""
        return map_image(self.sos, self.uncertainty_m_s, self.geometry, self.colour_range_m_s, self.health.verdict)

    def unprocessed(self, samples: NDArray[Any], grid: Grid | None) -> None:
        """Return None, because waveforms have no image of their own."""

    def region(self, mask: ArrayLike) -> RegionSpeed:
        """Measure the pixels at which a (rows, columns) mask is not 0."""
        mask = np.asarray(mask) != 0
        if mask.shape != self.sos.shape or not mask.any():
            raise UsctError(f"A region is a mask of the map's shape, {self.sos.shape}, with at least one pixel set.")
        return RegionSpeed.of(mask, self.sos, self.uncertainty_m_s, self.geometry.pixel_mm)

    def disc(self, x_mm: float, z_mm: float, radius_mm: float) -> RegionSpeed:
        """Measure a disc. `x_mm` runs from the map's first column, and `z_mm` from its first row."""
        return self.region(disc_mask(self.sos.shape, map_grid(self.geometry), x_mm, z_mm, radius_mm))
