"""An image as a PNG with axes and a colour bar. These are drawn once and cached, and each image is pasted in."""

from functools import lru_cache
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from usct_edge.runtime.core import image
from usct_edge.runtime.core.display import Axis
from usct_edge.runtime.core.image import SHADES, Scale
from usct_edge.runtime.engines.outcome import Served

BEYOND, INK, PAPER = 253, 254, 255  # palette indices
LEFT, TOP, RIGHT, BOTTOM = 64, 34, 104, 76  # margins in pixels
LINE = 22  # the height of a line of text, in pixels
HATCH_PITCH = 7  # pixels


def write(stream: IO[bytes], served: Served) -> None:
    """Write the result's picture as a PNG."""
    # Speckle compresses poorly, and compressing it takes longer than denoising it.
    drawn(served.image).save(stream, "PNG", compress_level=int(served.image.sharp))


def drawn(shown: image.Image) -> Image.Image:
    """Return a palette picture of an image, with axes, a colour bar and hatching over uncertain pixels."""
    display = shown.display
    _, _, low, high, colours, *_ = shown.scale
    shades = display((shown.values - low) * (SHADES / (high - low)), 0).clip(0, len(colours) // 3 - 1).astype(np.uint8)
    if (guesses := shown.guesses) is not None:
        hatched = _hatching(shades.shape) & (display(guesses.values, 0) > 0.5)
        # Black hatching would be invisible on the darkest shades.
        shades[hatched] = np.where(shades[hatched] < SHADES // 4, PAPER, INK)
    picture = _surround(display.down, display.across, shown.scale, shown.title, shown.guess_legend).copy()
    picture.paste(Image.frombytes("P", shades.shape[::-1], shades.tobytes()), (LEFT, TOP))
    return picture


@lru_cache(maxsize=4)
def _hatching(shape: tuple[int, ...]) -> NDArray[np.bool_]:
    return np.indices(shape).sum(0) % HATCH_PITCH == 0


@lru_cache(maxsize=4)
def _surround(down: Axis, across: Axis, scale: Scale, title: str, legend: str) -> Image.Image:
    """Draw everything but the image itself: the axes, the title, the legend and the colour bar."""
    right = LEFT + across.pixels
    bottom = TOP + down.pixels
    centre = LEFT + across.pixels / 2
    bar_bottom = max(bottom, TOP + 160)
    picture = Image.new("P", (right + RIGHT, bar_bottom + BOTTOM + (LINE if legend else 0)), PAPER)
    picture.putpalette(scale.colours.ljust(3 * PAPER, b"\0") + b"\xff" * 3)
    draw = ImageDraw.Draw(picture)
    font = ImageFont.load_default(15)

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
    label(picture.width / 2, picture.height - 10 - LINE, legend, "ms")
    label(picture.width / 2, picture.height - 10, "Research use only", "ms")

    left, top = right + 18, TOP
    label(left, TOP - 12, scale.unit, "ls")
    if len(scale.colours) > 3 * SHADES:
        top += 30
        draw.rectangle((left, TOP, left + 18, top - 10), BEYOND, INK)
        label(left + 27, TOP + 10, f"> {scale.high:g}", "lm")
    for y in range(top, bar_bottom):
        draw.line((left, y, left + 18, y), (bar_bottom - 1 - y) * SHADES // (bar_bottom - top))
    draw.rectangle((left, top - 1, left + 18, bar_bottom), outline=INK)
    for y, text in Axis("", scale.high, scale.low, bar_bottom - top).ticks():
        draw.line((left + 18, top + y, left + 23, top + y), INK)
        label(left + 27, top + y, text, "lm")
    return picture
