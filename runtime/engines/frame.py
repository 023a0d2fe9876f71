"""One frame as a source gives it: its samples, and what is known of where and when they were acquired."""

import time
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Fault
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.readers.regions import Regions


@dataclass(frozen=True, eq=False)
class Frame:
    source: str  # a file's name, or what stands for one
    index: int | None  # within the source; None where a whole file could not be read
    samples: NDArray[Any] = field(default_factory=lambda: np.empty(0), repr=False)
    grid: Grid | None = field(default=None, repr=False)
    probe: str | None = None
    recording: str = ""  # the source, if that holds several frames of its own
    time_s: float | None = None  # when it was acquired, from any start
    is_timed_on_entry: bool = False  # The pipeline sets `time_s` as it numbers the frame, so the two rise together.
    is_live: bool = False  # A newer frame may take its place in the queue.
    regions: Regions = field(default_factory=dict, repr=False)  # to measure in its result
    fault: Fault | None = None  # why its source could not give its samples
    arrived: float = field(default_factory=time.monotonic)

    @property
    def arrived_utc(self) -> datetime:
        """The date and time at which the frame arrived."""
        return datetime.fromtimestamp(time.time() - time.monotonic() + self.arrived, timezone.utc)

    @property
    def is_in_cine(self) -> bool:
        """Whether it is one of a sequence. Single-frame files share no state."""
        return bool(self.recording) or self.time_s is not None

    def without_samples(self) -> "Frame":
        """Return a copy that lets go of the samples' memory."""
        return replace(self, samples=np.empty(0))
