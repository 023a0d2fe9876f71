"""A run's logs, in JSON Lines format."""

import gzip
import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from usct_edge.runtime.core.errors import reading

LOG = "frames.jsonl"
CLIPS = "clips.jsonl"
SETTINGS = "run.json"
LONGEST_LINE = 1 << 20  # bytes
MAX_HELD = 100_000  # lines that wait in memory for room on the disk


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each line of a log as a dictionary. The log may be compressed. An incomplete last line is skipped."""
    open_log: Any = gzip.open if path.suffix == ".gz" else open
    with reading(path, "a run's log", "Use a folder that `usct-edge run` wrote."), open_log(path, "rb") as log:
        yield from (json.loads(line) for line in log if line.endswith(b"\n") and line.strip())


class Log:
    """A log file that holds only complete lines. Lines that do not fit on the disk are retried with the next one.

    It appends to an existing file, and starts a new one if its own is renamed, as logrotate does.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0  # in bytes, after the latest write
        self.held = deque[bytes](maxlen=MAX_HELD)
        self._file: FileIO | None = None

    def append(self, line: dict[str, Any]) -> None:
        """Queue a line, and write all queued lines. Raises OSError if that fails."""
        self.held.append(json.dumps(line).encode() + b"\n")
        self.flush()

    def flush(self) -> None:
        """Write the queued lines. Raises OSError if the disk is full, or if the file was deleted."""
        file = self._current_file()
        while self.held:
            self.size = file.seek(0, os.SEEK_END)
            if file.write(self.held[0]) < len(self.held[0]):
                file.truncate(self.size)
                raise OSError("No space left on device")
            self.size += len(self.held.popleft())

    def close(self) -> None:
        """Write any queued lines, and close the file. A later line opens it again."""
        try:
            if self.held:
                self.flush()
        finally:
            if self._file is not None:
                self._file.close()
                self._file = None

    def _current_file(self) -> FileIO:
        if self._file is not None:
            ours = os.fstat(self._file.fileno())
            with suppress(FileNotFoundError):
                if os.path.samestat(ours, self.path.stat()):
                    return self._file
            self._file.close()
            self._file = None
            if not ours.st_nlink:
                raise OSError(f"{self.path.name} was deleted, and will be started again")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = FileIO(self.path, "a+")
        # A power cut can leave half a line, which the next one must not be joined to.
        start = self._file.seek(max(0, self._file.seek(0, os.SEEK_END) - LONGEST_LINE))
        self._file.truncate(start + self._file.readall().rfind(b"\n") + 1)
        return self._file
