"""An image as a PNG, with axes and a colour bar. The surround is drawn once, and each image pasted into it."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

SHADES, BEYOND, INK, PAPER = 253, 253, 254, 255  # palette indices
LEFT, TOP, RIGHT, BOTTOM = 64, 34, 104, 76  # margins in pixels


class Axis(NamedTuple):
    label: str
    start: float  # at the top or left edge of the picture
    end: float
    pixels: int

    def ticks(self, apart: int = 50) -> list[tuple[float, str]]:
        """Round values at least `apart` pixels from each other: each one's place, and its text."""
        low, high = sorted((self.start, self.end))
        step = next(
            n * 10.0**e for e in range(-6, 12) for n in (1, 2, 5) if n * 10.0**e * self.pixels > apart * (high - low)
        )
        values = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
        return [((value - self.start) / (self.end - self.start) * (self.pixels - 1), f"{value:g}") for value in values]


class Scale(NamedTuple):
    unit: str
    low: float
    high: float
    colours: NDArray[np.uint8]  # (SHADES, 3), or with one more for anything above `high`


class Surround:
    def __init__(self, down: Axis, across: Axis, scale: Scale, title: str = "") -> None:
        right, bottom, centre = LEFT + across.pixels, TOP + down.pixels, LEFT + across.pixels / 2
        bar_bottom = max(bottom, TOP + 160)
        self.scale, self.picture = scale, Image.new("P", (right + RIGHT, bar_bottom + BOTTOM), PAPER)
        palette = np.zeros((256, 3), np.uint8)
        palette[: len(scale.colours)], palette[PAPER] = scale.colours, 255
        self.picture.putpalette(palette.tobytes())
        draw, font = ImageDraw.Draw(self.picture), ImageFont.load_default(15)

        def label(x: float, y: float, text: str, anchor: str) -> None:
            draw.text((x, y), text, INK, font, anchor)

        draw.rectangle((LEFT - 1, TOP - 1, right, bottom), outline=INK)
        for y, text in down.ticks():
            draw.line((LEFT - 6, TOP + y, LEFT - 1, TOP + y), INK)
            label(LEFT - 9, TOP + y, text, "rm")
        for x, text in across.ticks():
            draw.line((LEFT + x, bottom, LEFT + x, bottom + 5), INK)
            label(LEFT + x, bottom + 9, text, "mt")
        label(6, TOP - 12, down.label, "ls")
        label(centre, TOP - 12, title, "ms")
        label(centre, bottom + 42, across.label, "ms")
        label(self.picture.width / 2, self.picture.height - 10, "Research use only", "ms")

        left, top = right + 18, TOP
        label(left, TOP - 12, scale.unit, "ls")
        if len(scale.colours) > SHADES:
            top += 30
            draw.rectangle((left, TOP, left + 18, top - 10), BEYOND, INK)
            label(left + 27, TOP + 10, f"> {scale.high:g}", "lm")
        for y in range(top, bar_bottom):
            draw.line((left, y, left + 18, y), (bar_bottom - 1 - y) * SHADES // (bar_bottom - top))
        draw.rectangle((left, top - 1, left + 18, bar_bottom), outline=INK)
        for y, text in Axis("", scale.high, scale.low, bar_bottom - top).ticks():
            draw.line((left + 18, top + y, left + 23, top + y), INK)
            label(left + 27, top + y, text, "lm")

    def shades(self, values: NDArray[np.float32]) -> NDArray[np.uint8]:
        _, low, high, colours = self.scale
        return ((values - low) * (SHADES / (high - low))).clip(0, len(colours) - 1).astype(np.uint8)

    def write(self, path: Path, shades: NDArray[np.uint8], compress_level: int = 1) -> None:
        picture = self.picture.copy()
        picture.paste(Image.frombytes("P", shades.shape[::-1], shades.tobytes()), (LEFT, TOP))
        picture.save(path, "PNG", compress_level=compress_level)
