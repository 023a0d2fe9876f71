"""Results out: each frame's files, and its line in frames.jsonl."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from usct_edge.runtime.engine import Engine, Result
from usct_edge.runtime.errors import FrameError, UsctError, reading
from usct_edge.runtime.files import whole, write_whole
from usct_edge.runtime.loading import ENGINES
from usct_edge.runtime.manifest import FORMAT_VERSION

LOG, SETTINGS = "frames.jsonl", "run.json"
LONGEST_STEM_BYTES = 200  # so that a result's name fits wherever its input's did


def clear(folder: Path, overwrite: bool, inputs: Sequence[Path] = ()) -> None:
    """Refuse a folder with earlier results or, if asked, remove just the files that its log lists."""
    endings = (re.escape(kind.ending) for engine in ENGINES.values() for kind in engine.formats.values())
    result = re.compile(rf".*_\d{{6,}}({'|'.join(endings)})", re.DOTALL)
    taken = {path.name for path in folder.glob("*") if path.name in (LOG, SETTINGS) or result.fullmatch(path.name)}
    if at_risk := {(folder / name).resolve() for name in taken} & {path.resolve() for path in inputs}:
        raise UsctError(
            f"The input {min(at_risk)} is among the results that this run would replace. Choose another --output."
        )
    if taken and not overwrite:
        raise UsctError(
            f"{folder} already holds results, such as {min(taken)}. Choose another --output, or pass --overwrite."
        )
    if LOG in taken:
        for name in taken & {name for line in read_log(folder) for name in line["files"].values()}:
            (folder / name).unlink()


def read_log(folder: Path) -> Iterator[dict[str, Any]]:
    """A last line that a run has not finished writing is left out."""
    with (
        reading(folder / LOG, "a run's log", "Use a folder that `usct-edge run` wrote."),
        (folder / LOG).open("rb") as log,
    ):
        yield from (json.loads(line) for line in log if line.endswith(b"\n") and line.strip())


class ResultWriter:
    """A line is written after its files, so whatever the log names is whole."""

    def __init__(self, folder: Path, formats: Sequence[str], engine: Engine, probe: str | None = None) -> None:
        self.folder, self.formats, self.engine, self.probe = folder, formats, engine, probe
        self.counts: Counter[str] = Counter()
        settings = {
            "format_version": FORMAT_VERSION,
            "model": engine.backend.digest,
            "backend": engine.backend.name,
            "probe": probe,
        }
        write_whole(folder / SETTINGS, msgspec.json.format(msgspec.json.encode(settings | engine.settings)))
        self.log = (folder / LOG).open("w", encoding="utf-8", buffering=1)

    def accept(self, source: Path, index: int, result: Result, grid: Any) -> None:
        stem = source.stem.encode(errors="replace")[:LONGEST_STEM_BYTES].decode(errors="ignore")
        files = {name: f"{stem}_{self.counts.total():06}{self.engine.formats[name].ending}" for name in self.formats}
        for name, file in files.items():
            with whole(self.folder / file) as partial:
                self.engine.formats[name].write(partial, result, grid)
        details = {"latency_ms": round(result.latency_ms, 2), "files": files, "health": result.health.as_json()}
        self._log(source, index, "ok", details)
        self.counts[result.health.verdict] += 1

    def reject(self, source: Path, index: int | None, error: UsctError) -> None:
        """`index` is None where the whole file could not be read."""
        health = error.health if isinstance(error, FrameError) else None
        self._log(source, index, "rejected", {"reason": str(error), "files": {}, "health": health and health.as_json()})
        self.counts["rejected"] += 1

    def close(self) -> None:
        self.log.close()

    def _log(self, source: Path, index: int | None, status: str, details: dict[str, Any]) -> None:
        line = {"frame": self.counts.total(), "source": source.name, "index": index, "status": status}
        self.log.write(json.dumps(line | {"model": self.engine.backend.digest, "probe": self.probe} | details) + "\n")
