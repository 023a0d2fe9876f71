"""What the terminal shows of a run. The log has every frame."""

import sys
import time
from contextlib import suppress

from tqdm import tqdm

from usct_edge.runtime.engines.outcome import Outcome, Served, Unserved

REASONS_SHOWN, QUIET_S = 10, 10.0  # After so many, one is shown in each such time.


class Progress:
    def __init__(self, files: int | None) -> None:
        """There is a bar only for a known number of files."""
        self.bar = tqdm(total=files, unit="frame", leave=False, disable=None if files else True)
        self.shown, self.shown_at, self.passed_over = 0, 0.0, 0
        self.last_measured: Served | None = None  # the latest served frame that has regions, for the closing report

    def expect(self, frames: int) -> None:
        """A file that was counted as one frame has this many."""
        if self.bar.total:
            self.bar.total += frames - 1

    def see(self, outcome: Outcome) -> None:
        """Advance the bar, and say why a frame was not served unless too many reasons have been shown lately."""
        self.bar.update()
        if isinstance(outcome, Served) and outcome.frame.regions:
            self.last_measured = outcome
        if not isinstance(outcome, Unserved):
            return
        if (self.shown >= REASONS_SHOWN or outcome.fault.is_drop) and time.monotonic() < self.shown_at + QUIET_S:
            self.passed_over += 1
            return
        frame = outcome.frame
        which = "" if frame.index is None else f" frame {frame.index} of {frame.source}"
        others = f" (and {self.passed_over} more since the last message)" if self.passed_over else ""
        with suppress(OSError):  # A terminal that has gone must not stop the imaging.
            tqdm.write(f"{outcome.status.capitalize()}{which}{others}: {outcome.fault.reason}", sys.stderr)
        self.shown, self.shown_at, self.passed_over = self.shown + 1, time.monotonic(), 0

    def close(self) -> None:
        self.bar.close()
