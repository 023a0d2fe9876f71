"""One result as the console draws it."""

import time
from typing import Any

import numpy as np

from usct_edge.runtime.core.image import Image
from usct_edge.runtime.engines.outcome import Served

MOST_PIXELS = 1024  # each way; a screen shows no more


def view(served: Served) -> dict[str, Any]:
    return {
        "line": served.line(),
        "scale": served.image.scale._asdict(),
        "panels": list(map(_panel, served.images)),
        "legend": served.image.guess_legend,
        "age_s": time.monotonic() - served.frame.arrived,
    }


def _panel(image: Image) -> dict[str, Any]:
    values, spacing_mm, origin_mm = image.plane()
    every, step = [-(-size // MOST_PIXELS) for size in values.shape], image.scale.step
    zero = image.scale.reach[0]
    values = values[:: every[0], :: every[1]]
    guesses = image.guesses
    return {
        "guesses": guesses and (guesses.plane().values[:: every[0], :: every[1]] == 1).tobytes(),
        "title": image.title,
        "shape": values.shape,
        "unit": "mm" if spacing_mm else "pixels",
        "spacing": np.multiply(spacing_mm or 1, every).tolist(),
        "origin": origin_mm,
        "sharp": image.sharp,
        "step": step,
        "zero": zero,
        "values": ((values - zero) / step).round().clip(0, 2**16 - 1).astype("<u2").tobytes(),
    }
