"""A map as a PNG, with axes in mm and a colour bar in m/s."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.pictures import SHADES, Axis, Scale, Surround

WINDOW_M_S = 1380, 1700  # soft tissue; anything faster is drawn as bone
# Lightness rises steadily through these, so the map also reads in grey and to colour-blind eyes.
RAMP = (20, 12, 60), (62, 62, 140), (36, 125, 150), (50, 180, 120), (190, 220, 60), (255, 235, 90)
BONE_COLOUR = 250, 215, 225


def palette() -> NDArray[np.uint8]:
    """The shades, then bone."""
    shades = [np.interp(np.linspace(0, len(RAMP) - 1, SHADES), range(len(RAMP)), part) for part in np.array(RAMP).T]
    return np.vstack([np.transpose(shades), BONE_COLOUR]).round().astype(np.uint8)


def write_png(path: Path, sos: NDArray[np.float32], geometry: Geometry) -> None:
    surround, zoom = _surround(geometry)
    surround.write(path, surround.shades(sos).repeat(zoom, 0).repeat(zoom, 1))


@lru_cache(maxsize=4)
def _surround(geometry: Geometry) -> tuple[Surround, int]:
    zoom, half = max(1, round(800 / max(geometry.rows, geometry.columns))), geometry.pixel_mm / 2
    down = Axis("z (mm)", -half, geometry.depth_mm + half, geometry.rows * zoom)
    across = Axis("x (mm)", -half, geometry.width_mm + half, geometry.columns * zoom)
    return Surround(down, across, Scale("m/s", *WINDOW_M_S, palette()), f"{geometry.top_probe} probe"), zoom
