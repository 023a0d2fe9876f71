"""The default probe name, pixel spacing, regions and examination, for frames that have none of their own."""

import logging
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from usct_edge.runtime.channels.beamforming import Beamforming, Channels
from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.readers.regions import Regions
from usct_edge.runtime.stream.examinations import Examinations

SPACING_MM = 1e-3, 10.0  # the smallest and the largest valid pixel spacing

_grid = lru_cache(maxsize=4)(Grid.even)
_warn_once = lru_cache(logging.getLogger(__name__).warning)


def read_spacing(text: str) -> tuple[float, float]:
    """Parse text such as 0.1,0.3 as the (row, column) spacing in mm. Raises FrameError if it is invalid."""
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*[,x]\s*(\d*\.?\d+)\s*", text)
    if not match or not all(SPACING_MM[0] <= float(step) <= SPACING_MM[1] for step in match.groups()):
        raise FrameError(
            Code.BAD_REQUEST,
            f"{text[:40]!r} is not a pixel spacing.",
            "Give the mm between rows, then between columns, each from "
            f"{SPACING_MM[0]:g} to {SPACING_MM[1]:g}, such as 0.1,0.3.",
        )
    return float(match[1]), float(match[2])


@dataclass(frozen=True)
class Labels:
    """The probe name, pixel spacing, regions and examination to attach to frames."""

    probe: str | None = None
    pixel_mm: tuple[float, float] | None = None  # for IQ with no grid of its own
    regions: Regions = field(default_factory=dict)
    examinations: Examinations = field(default_factory=Examinations)
    beamforming: Beamforming | None = None  # if the frames are channel data, and may come as bare arrays

    def label(self, frame: Frame) -> Frame:
        """Return the frame with this probe and these regions, and with this spacing and examination if it has none."""
        if self.beamforming and frame.fault is None:
            frame = replace(frame, samples=Channels(frame.samples, self.beamforming), grid=self.beamforming.grid)
        grid = frame.grid
        if self.pixel_mm and grid is not None:
            _warn_once("--pixel-mm is not used for files that have a grid of their own.")
        elif self.pixel_mm and frame.samples.ndim > 2:
            grid = _grid(frame.samples.shape[1:3], self.pixel_mm)
        examination = frame.examination or self.examinations.current
        return replace(frame, probe=self.probe, examination=examination, regions=self.regions, grid=grid)
