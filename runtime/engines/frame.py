"""One frame as a source gives it: its samples, and what is known of where and when they were acquired."""

import time
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Fault
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.engines.examination import Examination
from usct_edge.runtime.readers.regions import Regions


@dataclass(frozen=True, eq=False)
class Frame:
    """One input frame: its samples, origin, timing and labels."""

    source: str  # a file's name, or a label such as stdin or http
    index: int | None  # within the source; None where a whole file could not be read
    samples: NDArray[Any] = field(default_factory=lambda: np.empty(0), repr=False)
    grid: Grid | None = field(default=None, repr=False)
    probe: str | None = None
    examination: Examination | None = None  # the patient and study; None until the frame is labelled
    recording: str = ""  # the source's name, if the source holds a sequence of frames
    time_s: float | None = None  # the acquisition time, from an arbitrary origin
    is_timed_on_entry: bool = False  # The pipeline sets `time_s` when it numbers the frame, so both keep one order.
    is_live: bool = False  # A newer frame may take its place in the queue.
    regions: Regions = field(default_factory=dict, repr=False)  # the regions to measure in the result
    fault: Fault | None = None  # why the source could not provide the samples
    arrived: float = field(default_factory=time.monotonic)
    ends_recording: bool = False  # It is the last frame of its cine, whose clips can then be finished.
    checksum: str | None = None  # of a watched file's frame, by which the journal knows it again

    @property
    def arrived_utc(self) -> datetime:
        """The date and time at which the frame arrived."""
        return datetime.fromtimestamp(time.time() - time.monotonic() + self.arrived, timezone.utc)

    @property
    def is_in_cine(self) -> bool:
        """Whether the frame is part of a sequence. Single-frame files share no state."""
        return bool(self.recording) or self.time_s is not None

    def without_samples(self) -> "Frame":
        """Return a copy with no samples, so that their memory can be freed."""
        return replace(self, samples=np.empty(0))
