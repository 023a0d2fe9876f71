"""A map as a PNG, with axes in mm and a colour bar in m/s. The frame is drawn once, and each map pasted into it."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from usct_edge.runtime.geometry import Geometry

WINDOW_M_S = 1380, 1700  # soft tissue; anything faster is drawn as bone
SHADES, BONE, INK, PAPER = 253, 253, 254, 255  # palette indices
# Lightness rises steadily through these, so the map also reads in grey and to colour-blind eyes.
RAMP = (20, 12, 60), (62, 62, 140), (36, 125, 150), (50, 180, 120), (190, 220, 60), (255, 235, 90)
BONE_COLOUR = 250, 215, 225
LEFT, TOP, RIGHT, BOTTOM = 64, 34, 104, 76  # margins in pixels


def palette() -> NDArray[np.uint8]:
    shades = [np.interp(np.linspace(0, len(RAMP) - 1, SHADES), range(len(RAMP)), part) for part in np.array(RAMP).T]
    return np.vstack([np.transpose(shades), BONE_COLOUR, (0, 0, 0), (255, 255, 255)]).round().astype(np.uint8)


def write_png(path: Path, sos: NDArray[np.float32], geometry: Geometry) -> None:
    picture, zoom = _axes(geometry)
    picture = picture.copy()
    shade = ((sos - WINDOW_M_S[0]) * (SHADES / (WINDOW_M_S[1] - WINDOW_M_S[0]))).clip(0, BONE).astype(np.uint8)
    shade = shade.repeat(zoom, 0).repeat(zoom, 1)
    picture.paste(Image.frombytes("P", shade.shape[::-1], shade.tobytes()), (LEFT, TOP))
    picture.save(path, "PNG", compress_level=1)


@lru_cache(maxsize=4)
def _axes(geometry: Geometry) -> tuple[Image.Image, int]:
    zoom = max(1, round(800 / max(geometry.rows, geometry.columns)))
    width, height = geometry.columns * zoom, geometry.rows * zoom
    right, bottom, centre = LEFT + width, TOP + height, LEFT + width / 2
    picture = Image.new("P", (right + RIGHT, bottom + BOTTOM), PAPER)
    picture.putpalette(palette().tobytes())
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(15)

    def label(x: float, y: float, text: str, anchor: str) -> None:
        draw.text((x, y), text, INK, font, anchor)

    draw.rectangle((LEFT - 1, TOP - 1, right, bottom), outline=INK)
    step_mm = next(n * 10.0**e for e in range(-3, 9) for n in (1, 2, 5) if n * 10.0**e * zoom > 50 * geometry.pixel_mm)
    for mm in np.arange(0, geometry.depth_mm + 1e-6, step_mm):
        y = TOP + (mm / geometry.pixel_mm + 0.5) * zoom
        draw.line((LEFT - 6, y, LEFT - 1, y), INK)
        label(LEFT - 9, y, f"{mm:g}", "rm")
    for mm in np.arange(0, geometry.width_mm + 1e-6, step_mm):
        x = LEFT + (mm / geometry.pixel_mm + 0.5) * zoom
        draw.line((x, bottom, x, bottom + 5), INK)
        label(x, bottom + 9, f"{mm:g}", "mt")
    label(6, TOP - 12, "z (mm)", "ls")
    label(centre, TOP - 12, f"{geometry.top_probe} probe", "ms")
    label(centre, bottom + 42, "x (mm)", "ms")
    label(picture.width / 2, picture.height - 10, "Research use only", "ms")

    bar_left, bar_top = right + 18, TOP + 30
    draw.rectangle((bar_left, TOP, bar_left + 18, bar_top - 10), BONE, INK)
    label(bar_left + 27, TOP + 10, f"> {WINDOW_M_S[1]}", "lm")
    for y in range(bar_top, bottom):
        draw.line((bar_left, y, bar_left + 18, y), (bottom - 1 - y) * SHADES // (bottom - bar_top))
    draw.rectangle((bar_left, bar_top - 1, bar_left + 18, bottom), outline=INK)
    for speed in range(1400, WINDOW_M_S[1] + 1, 50 if height > 250 else 100):
        y = float(np.interp(speed, WINDOW_M_S, (bottom - 0.5, bar_top - 0.5)))
        draw.line((bar_left + 18, y, bar_left + 23, y), INK)
        label(bar_left + 27, y, str(speed), "lm")
    label(bar_left, TOP - 12, "m/s", "ls")
    return picture, zoom
