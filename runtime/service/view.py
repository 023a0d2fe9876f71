"""One result as the console draws it."""

import time
from typing import Any

import numpy as np

from usct_edge.runtime.image import Image
from usct_edge.runtime.job import Job

MOST_PIXELS = 1024  # each way; a screen shows no more


def view(job: Job) -> dict[str, Any]:
    return {
        "line": job.line(),
        "scale": job.image.scale._asdict(),
        "panels": list(map(_panel, job.images)),
        "legend": job.image.guess_legend,
        "age_s": time.monotonic() - job.arrived,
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
