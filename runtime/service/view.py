"""One result as the console draws it."""

import time
from typing import Any

import numpy as np

from usct_edge.runtime.engine import Engine
from usct_edge.runtime.image import Image
from usct_edge.runtime.job import Job

MOST_PIXELS = 1024  # each way; a screen shows no more
STEPS = {"dB": 0.01, "m/s": 0.1}  # of the 16-bit values, which the page windows for itself


def view(engine: Engine, job: Job) -> dict[str, Any]:
    assert job.frame is not None
    image, raw = job.image, engine.unprocessed(job.frame, job.result, job.grid)
    panels = [_panel("Raw", raw), _panel("Denoised", image)] if raw else [_panel(image.title, image)]
    return {
        "line": job.line(),
        "scale": image.scale._asdict(),
        "panels": panels,
        "age_s": time.monotonic() - job.arrived,
    }


def _panel(title: str, image: Image) -> dict[str, Any]:
    values, spacing_mm, origin_mm = image.plane()
    every, step = [-(-size // MOST_PIXELS) for size in values.shape], STEPS[image.scale.unit]
    values = values[:: every[0], :: every[1]]
    return {
        "title": title,
        "shape": values.shape,
        "unit": "mm" if spacing_mm else "pixels",
        "spacing": np.multiply(spacing_mm or 1, every).tolist(),
        "origin": origin_mm,
        "sharp": image.sharp,
        "step": step,
        "values": (values / step).round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes(),
    }
