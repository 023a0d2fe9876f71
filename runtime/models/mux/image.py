"""The colour scales and the grid with which a map is displayed."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.core.image import SHADES, Image, Scale
from usct_edge.runtime.models.mux.geometry import FASTEST_M_S, SLOWEST_M_S, Geometry
from usct_edge.runtime.models.mux.uncertainty import GUESS_ABOVE_M_S

WINDOW_M_S = 1380.0, 1700.0  # soft tissue; anything faster is drawn as bone
# Lightness rises steadily along this ramp, so the map is readable in greyscale and with colour blindness.
RAMP = (20, 12, 60), (62, 62, 140), (36, 125, 150), (50, 180, 120), (190, 220, 60), (255, 235, 90)
UNCERTAINTY_RAMP = (255, 255, 255), (255, 215, 120), (240, 120, 50), (160, 20, 40)
STEP_M_S = 0.1
BONE_COLOUR = 250, 215, 225


def _shades(ramp: tuple[tuple[int, int, int], ...], beyond: tuple[int, int, int]) -> bytes:
    shades = [np.interp(np.linspace(0, len(ramp) - 1, SHADES), range(len(ramp)), part) for part in np.array(ramp).T]
    return np.vstack([np.transpose(shades), beyond]).round().astype(np.uint8).tobytes()


_COLOURS = _shades(RAMP, BONE_COLOUR)
_UNCERTAINTY = Scale(
    "Uncertainty of speed", "m/s", 0, 100, _shades(UNCERTAINTY_RAMP, (70, 0, 20)), (0, FASTEST_M_S), STEP_M_S
)


def checked_colour_range(given: Any) -> tuple[float, float]:
    """Validate a (low, high) colour range in m/s, and return it as floats. None gives the default range."""
    pair = np.asarray(WINDOW_M_S if given is None else given)
    if pair.shape != (2,) or pair.dtype.kind not in "fiu" or not SLOWEST_M_S <= pair[0] <= pair[1] - 1 < FASTEST_M_S:
        raise UsctError(
            f"The colour range is {given!r}. Give two speeds from {SLOWEST_M_S:g} to {FASTEST_M_S:g} m/s, the lower "
            "first, such as 1480 and 1620."
        )
    return float(pair[0]), float(pair[1])


def map_image(
    sos: NDArray[np.float32],
    uncertainty_m_s: NDArray[np.float32] | None,
    geometry: Geometry,
    colour_range_m_s: tuple[float, float] = WINDOW_M_S,
    verdict: str = "ok",
) -> Image:
    """Return a (rows, columns) map in m/s as an image to display, with its uncertainty if it has one."""
    title = f"{geometry.top_probe} probe" + ("" if verdict == "ok" else f" ({verdict} frame)")
    grid = map_grid(geometry)
    scale = Scale("Speed of sound", "m/s", *colour_range_m_s, _COLOURS, (SLOWEST_M_S, FASTEST_M_S), STEP_M_S)
    uncertainty = None if uncertainty_m_s is None else Image(uncertainty_m_s, grid, _UNCERTAINTY, title, sharp=True)
    return Image(sos, grid, scale, title, sharp=True, uncertainty=uncertainty, guess_above=GUESS_ABOVE_M_S)


@lru_cache(maxsize=4)
def map_grid(geometry: Geometry) -> Grid:
    """Return the pixel grid of the geometry's maps."""
    return Grid.even((geometry.rows, geometry.columns), (geometry.pixel_mm, geometry.pixel_mm))
