"""What the user says of frames that do not say it themselves."""

import logging
import re
from dataclasses import dataclass, field
from functools import lru_cache

from usct_edge.runtime.errors import FrameError
from usct_edge.runtime.grid import Grid
from usct_edge.runtime.job import Job
from usct_edge.runtime.regions import Regions

SPACING_MM = 1e-3, 10.0

_grid = lru_cache(maxsize=4)(Grid.even)
_warn_once = lru_cache(logging.getLogger(__name__).warning)


def read_spacing(text: str) -> tuple[float, float]:
    found = re.fullmatch(r"\s*(\d*\.?\d+)\s*[,x]\s*(\d*\.?\d+)\s*", text)
    if not found or not all(SPACING_MM[0] <= float(step) <= SPACING_MM[1] for step in found.groups()):
        raise FrameError(
            f"{text[:40]!r} is no pixel spacing. Give the mm between rows, then between columns, each from "
            f"{SPACING_MM[0]:g} to {SPACING_MM[1]:g}, such as 0.1,0.3."
        )
    return float(found[1]), float(found[2])


@dataclass(frozen=True)
class Labels:
    probe: str | None = None
    pixel_mm: tuple[float, float] | None = None  # for IQ with no grid of its own
    regions: Regions = field(default_factory=dict)

    def label(self, job: Job) -> Job:
        job.probe = self.probe
        job.regions = self.regions
        if self.pixel_mm and job.grid is None and job.frame is not None and job.frame.ndim > 2:
            job.grid = _grid(job.frame.shape[1:3], self.pixel_mm)
        elif self.pixel_mm and job.grid is not None:
            _warn_once("--pixel-mm is not used for files that have a grid of their own.")
        return job
