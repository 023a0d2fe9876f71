"""A run's progress bar and fault messages in the terminal. Only the log lists every frame."""

import sys
import time
from contextlib import suppress

from tqdm import tqdm

from usct_edge.runtime.engines.outcome import Outcome, Served, Unserved

REASONS_SHOWN = 10  # After this many messages, and always for dropped frames, messages are rate-limited.
QUIET_S = 10.0  # the shortest time between rate-limited messages


class Progress:
    """A progress bar, with rate-limited messages about frames that were not served."""

    def __init__(self, files: int | None) -> None:
        """Show a bar only if the number of files is known."""
        self.bar = tqdm(total=files, unit="frame", leave=False, disable=None if files else True)
        self.shown = 0
        self.shown_at = 0.0
        self.suppressed = 0
        self.last_measured: Served | None = None  # the latest served frame that has regions, for the closing report

    def expect(self, frames: int) -> None:
        """Correct the bar's total for a file that has `frames` frames. Each file is first counted as one frame."""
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
            self.suppressed += 1
            return
        frame = outcome.frame
        which = "" if frame.index is None else f" frame {frame.index} of {frame.source}"
        others = f" (and {self.suppressed} more since the last message)" if self.suppressed else ""
        with suppress(OSError):  # A closed terminal must not stop the imaging.
            tqdm.write(f"{outcome.status.capitalize()}{which}{others}: {outcome.fault.reason}", sys.stderr)
        self.shown += 1
        self.shown_at = time.monotonic()
        self.suppressed = 0

    def close(self) -> None:
        """Remove the progress bar."""
        self.bar.close()
