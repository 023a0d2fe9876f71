"""The rotation of `frames.jsonl`, which bounds the log of a run that has no end.

A full log becomes a segment, named for its last frame. The newest few segments stay as they are. An older one is folded
into a summary for the probe report. It is then deleted or, if it names saved results, compressed.
"""

import gzip
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from usct_edge.runtime.core.errors import reading
from usct_edge.runtime.core.files import atomic_write
from usct_edge.runtime.core.manifest import FORMAT_VERSION, Versioned, decode
from usct_edge.runtime.writers.log import LOG, read_log

SUMMARY = "frames.summary.json"
SEGMENT = re.compile(r"frames\.(\d+)\.jsonl(\.gz)?")
SEGMENT_BYTES = 8_000_000
KEPT_SEGMENTS = 3

Line = dict[str, Any]
Summarise = Callable[[Iterable[Line], Any], Any]  # It takes lines and the earlier summary, and returns the new one.


class Summary(Versioned):
    """What is left of the frames up to and including `last_frame`."""

    last_frame: int = -1
    content: Any = None  # as the model's `summarise_log` gives it


def segment_path(folder: Path, last_frame: int) -> Path:
    """Return the name that the log takes when it is full."""
    return folder / f"frames.{last_frame:012}.jsonl"


def read_summary(folder: Path) -> Summary:
    """Return the summary of a folder's oldest frames. It is empty if no segment has been folded yet."""
    if not (path := folder / SUMMARY).exists():
        return Summary(FORMAT_VERSION)
    with reading(path, "a log's summary", "Delete it. The report then leaves out the frames that it counted."):
        return decode(path.read_bytes(), Summary, path)


def lines_after(folder: Path, frame: int) -> Iterator[Line]:
    """Yield the lines of the frames whose numbers are above `frame`, from the uncompressed segments and the log."""
    segments = [path for last, path in _segments(folder) if last > frame]
    for path in filter(Path.exists, [*segments, folder / LOG]):
        yield from (line for line in read_log(path) if line["frame"] > frame)


def fold_old_segments(folder: Path, summarise: Summarise) -> None:
    """Fold and remove all but the newest segments. After a kill at any point, a second call finishes the work."""
    for last, path in _segments(folder)[:-KEPT_SEGMENTS]:
        summary = read_summary(folder)
        if last > summary.last_frame:
            folded = Summary(FORMAT_VERSION, last, summarise(read_log(path), summary.content))
            atomic_write(folder / SUMMARY, msgspec.json.encode(folded))
        if any(line["files"] for line in read_log(path)):
            atomic_write(path.with_name(f"{path.name}.gz"), gzip.compress(path.read_bytes(), 6))
        path.unlink()


def _segments(folder: Path) -> list[tuple[int, Path]]:
    found = ((SEGMENT.fullmatch(path.name), path) for path in folder.glob("frames.*.jsonl"))
    return sorted((int(name[1]), path) for name, path in found if name)
