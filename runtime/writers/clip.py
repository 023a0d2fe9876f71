"""Clips: files that hold many frames, and appear under their name only once they are complete."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Protocol

from usct_edge.runtime.core.files import atomic_open
from usct_edge.runtime.engines.outcome import Served


class Clip(Protocol):
    """The writer of one clip. All its frames have the same size, grid and probe."""

    def add(self, served: Served) -> bool:
        """Append a frame, and return whether there is room for another."""

    def finish(self) -> None:
        """Write whatever is still needed to make the file complete."""


StartClip = Callable[[IO[bytes], Served], Clip]  # takes the stream and the first frame, but does not add that frame


class OpenClip:
    """A clip that is being written. If its writer fails, the partial file is removed."""

    def __init__(self, path: Path, start: StartClip, first: Served) -> None:
        self.path = path
        self.series = first.series
        self.count = 0
        self.first = self.last = first.ticket.number
        with ExitStack() as file:
            self.clip = start(file.enter_context(atomic_open(path)), first)
            self.file = file.pop_all()

    def add(self, served: Served) -> bool:
        """Append a frame, and return whether there is room for another."""
        with self.file as file:
            has_room = self.clip.add(served)
            self.file = file.pop_all()
        self.last = served.ticket.number
        self.count += 1
        return has_room

    def finish(self) -> dict[str, Any]:
        """Complete the file, move it to its final name, and return its frame range and count for `clips.jsonl`."""
        with self.file:
            self.clip.finish()
        return {"first_frame": self.first, "last_frame": self.last, "frames": self.count}
