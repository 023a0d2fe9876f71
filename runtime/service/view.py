"""The data that the console needs to draw one result."""

import time
from dataclasses import asdict
from typing import Any

import numpy as np

from usct_edge.runtime.core.image import Image
from usct_edge.runtime.engines.examination import Examination
from usct_edge.runtime.engines.outcome import Served

MAX_PIXELS = 1024  # along each axis; a screen shows no more


def view(served: Served) -> dict[str, Any]:
    """Return a served frame's log line, examination, scale, image panels, legend and age in seconds."""
    return {
        "line": served.line(),
        "examination": served.frame.examination and examination_view(served.frame.examination),
        "scale": served.image.scale._asdict(),
        "panels": list(map(_panel, served.images)),
        "legend": served.image.guess_legend,
        "age_s": time.monotonic() - served.frame.arrived,
    }


def examination_view(examination: Examination) -> dict[str, str]:
    """Return an examination's patient ID and name, study ID, Study Instance UID and start time."""
    started = examination.started.isoformat(timespec="seconds")
    return asdict(examination.identity) | {"study_uid": examination.study_uid, "started": started}


def _panel(image: Image) -> dict[str, Any]:
    """Return one image, decimated to MAX_PIXELS and quantised to uint16 as (value - zero) / step."""
    values, spacing_mm, origin_mm = image.plane()
    strides = [-(-size // MAX_PIXELS) for size in values.shape]
    step = image.scale.step
    zero = image.scale.reach[0]
    values = values[:: strides[0], :: strides[1]]
    guesses = image.guesses
    return {
        "guesses": guesses and (guesses.plane().values[:: strides[0], :: strides[1]] == 1).tobytes(),
        "title": image.title,
        "shape": values.shape,
        "unit": "mm" if spacing_mm else "pixels",
        "spacing": np.multiply(spacing_mm or 1, strides).tolist(),
        "origin": origin_mm,
        "sharp": image.sharp,
        "step": step,
        "zero": zero,
        "values": ((values - zero) / step).round().clip(0, 2**16 - 1).astype("<u2").tobytes(),
    }
