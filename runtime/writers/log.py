"""A run's logs, in JSON Lines format."""

import json
import os
from collections import deque
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import Any

from usct_edge.runtime.core.errors import reading

LOG = "frames.jsonl"
CLIPS = "clips.jsonl"
SETTINGS = "run.json"
MAX_HELD = 100_000  # lines that wait in memory for room on the disk


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each line of a log as a dictionary. An incomplete last line is skipped."""
    with reading(path, "a run's log", "Use a folder that `usct-edge run` wrote."), path.open("rb") as log:
        yield from (json.loads(line) for line in log if line.endswith(b"\n") and line.strip())


class Log:
    """A log file that holds only complete lines. Lines that do not fit on the disk are retried with the next one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.held = deque[bytes](maxlen=MAX_HELD)
        self.file: FileIO | None = None

    def append(self, line: dict[str, Any]) -> None:
        """Queue a line, and write all queued lines. Raises OSError if that fails."""
        self.held.append(json.dumps(line).encode() + b"\n")
        self.flush()

    def flush(self) -> None:
        """Write the queued lines, opening the file if needed.

        Raises OSError if the disk is full or the file was deleted.
        """
        if self.file is not None and not os.fstat(self.file.fileno()).st_nlink:
            self.file.close()
            self.file = None
            raise OSError(f"{self.path.name} was deleted, and will be started again")
        if self.file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = FileIO(self.path, "w")
        while self.held:
            length = self.file.seek(0, os.SEEK_END)
            if self.file.write(self.held[0]) < len(self.held[0]):
                self.file.truncate(length)
                raise OSError("No space left on device")
            self.held.popleft()

    def close(self) -> None:
        """Write any queued lines, and close the file."""
        try:
            if self.held:
                self.flush()
        finally:
            if self.file is not None:
                self.file.close()
