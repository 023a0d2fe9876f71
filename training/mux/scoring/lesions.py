"""Lesion scores, which need only a true map and a predicted map.

A lesion is a compact mass that differs from the tissue all around it, in the third of the depth nearest the first row.
It may be faster or slower, so a pocket of fat in muscle counts as one.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from usct_edge.runtime.models.mux.geometry import SOFT_TISSUE_BELOW_M_S, Geometry

Map = NDArray[np.float32]

MIN_CONTRAST_M_S = 25.0
AREA_MM2 = 10.0, 300.0
BACKGROUND_MM = 22.0  # the side of the window whose median is a pixel's background
RING_MM = 1.5, 3.5  # the range of distances from a mass's edge in which its surroundings are measured
ENCLOSED = 0.8  # the fraction of that ring that must differ from the mass
FOUND = 0.5  # A true lesion is found if the prediction shows at least this fraction of its contrast.
INVENTED = 0.25  # A predicted lesion is invented if the truth has less than this fraction of its contrast.


class Mass(NamedTuple):
    """One lesion, as (rows, columns) masks of its inside and of a ring of tissue around it."""

    inside: NDArray[np.bool_]
    ring: NDArray[np.bool_]

    def contrast_m_s(self, sos: Map) -> float:
        """Return the mean speed inside the mass minus the median speed in its ring, in the map `sos`."""
        return float(sos[self.inside].mean() - np.median(sos[self.ring]))


def masses(sos: Map, geometry: Geometry) -> list[Mass]:
    """Return the lesions in a (rows, columns) map in m/s."""
    step = max(1, round(1.5 / geometry.pixel_mm))
    window = 1 + 2 * round(BACKGROUND_MM / geometry.pixel_mm / step / 2)
    coarse = ndimage.median_filter(sos[: geometry.rows // 2 : step, ::step], window, mode="nearest")
    background = coarse.repeat(step, 0).repeat(step, 1)[:, : geometry.columns]
    excess = np.zeros_like(sos)
    found = []
    excess[: len(background)] = sos[: len(background)] - background
    for sign in (1, -1):
        labels, _ = ndimage.label(ndimage.binary_opening(sign * excess > MIN_CONTRAST_M_S))
        areas_mm2 = np.bincount(labels.ravel()) * geometry.pixel_mm**2
        for label in 1 + np.flatnonzero((areas_mm2[1:] >= AREA_MM2[0]) & (areas_mm2[1:] <= AREA_MM2[1])):
            inside = labels == label
            if np.nonzero(inside)[0].mean() > geometry.rows / 3 or sos[inside].max() >= SOFT_TISSUE_BELOW_M_S:
                continue
            apart_mm = ndimage.distance_transform_edt(~inside) * geometry.pixel_mm
            ring = (apart_mm >= RING_MM[0]) & (apart_mm <= max(RING_MM[1], RING_MM[0] + geometry.pixel_mm))
            differs = sign * (sos[inside].mean() - sos[ring]) > MIN_CONTRAST_M_S / 2
            if ring.any() and differs.mean() >= ENCLOSED:
                found.append(Mass(inside, ring))
    return found


@dataclass
class LesionScores:
    """Accumulates the recovered contrast of true lesions, and the count of false positives (`invented`)."""

    recovered: list[float] = field(default_factory=list)  # the predicted fraction of each true lesion's contrast
    invented: int = 0

    def add(self, sos: Map, truth: Map, geometry: Geometry) -> None:
        """Score one predicted map against its true map. Both are (rows, columns) in m/s."""
        self.recovered += [mass.contrast_m_s(sos) / mass.contrast_m_s(truth) for mass in masses(truth, geometry)]
        shown = masses(sos, geometry)
        self.invented += sum(mass.contrast_m_s(truth) / mass.contrast_m_s(sos) < INVENTED for mass in shown)

    def as_json(self) -> dict[str, Any]:
        """Return the counts of true, found and invented lesions, and the median fraction of contrast recovered."""
        return {
            "lesions": len(self.recovered),
            "lesions_found": sum(share >= FOUND for share in self.recovered),
            "lesions_invented": self.invented,
            "contrast_recovered": float(np.median(self.recovered)) if self.recovered else None,
        }
