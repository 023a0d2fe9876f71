"""How a map is shown."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.geometry import FASTEST_M_S, SLOWEST_M_S, Geometry
from usct_edge.runtime.grid import Grid
from usct_edge.runtime.image import SHADES, Image, Scale

WINDOW_M_S = 1380, 1700  # soft tissue; anything faster is drawn as bone
# Lightness rises steadily through these, so the map also reads in grey and to colour-blind eyes.
RAMP = (20, 12, 60), (62, 62, 140), (36, 125, 150), (50, 180, 120), (190, 220, 60), (255, 235, 90)
STEP_M_S = 0.1
BONE_COLOUR = 250, 215, 225


def palette() -> NDArray[np.uint8]:
    """The shades, then bone."""
    shades = [np.interp(np.linspace(0, len(RAMP) - 1, SHADES), range(len(RAMP)), part) for part in np.array(RAMP).T]
    return np.vstack([np.transpose(shades), BONE_COLOUR]).round().astype(np.uint8)


def map_image(sos: NDArray[np.float32], geometry: Geometry, verdict: str) -> Image:
    title = f"{geometry.top_probe} probe" + ("" if verdict == "ok" else f" ({verdict} frame)")
    return Image(sos, *_grid_and_scale(geometry), title, sharp=True)


@lru_cache(maxsize=4)
def _grid_and_scale(geometry: Geometry) -> tuple[Grid, Scale]:
    grid = Grid.even((geometry.rows, geometry.columns), (geometry.pixel_mm, geometry.pixel_mm))
    return grid, Scale("Speed of sound", "m/s", *WINDOW_M_S, palette().tobytes(), (SLOWEST_M_S, FASTEST_M_S), STEP_M_S)
