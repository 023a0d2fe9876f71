"""Turning the spools in an output folder into clips, and listing them in `clips.jsonl`."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

from usct_edge.runtime.models.registry import model_type
from usct_edge.runtime.writers.clip import SPOOL, Spool
from usct_edge.runtime.writers.formats import ClipFormat
from usct_edge.runtime.writers.log import CLIPS, Log, read_log


def finish_spool(path: Path, log: Log, before: int | None = None, listed: Collection[str] = ()) -> None:
    """Assemble one clip from its frames whose numbers are under `before`, log it, and delete its spool.

    A clip that is `listed` in the log already was finished just before a kill. If the disk fails, the log gets a line
    with the reason under `unsaved`, the spool stays for another try, and the error is raised.
    """
    spool = Spool(path)
    if (heading := spool.heading) is not None and spool.clip_path.name not in listed:
        kind = model_type(heading.model).formats()[heading.format]
        assert isinstance(kind, ClipFormat)
        try:
            has_frames = spool.assemble(kind.load(), before)
        except OSError as error:
            log.append(_line(spool) | {"files": {}, "unsaved": f"{spool.clip_path.name}: {error.strerror or error}."})
            raise
        if has_frames:
            try:
                log.append(_line(spool) | {"files": {heading.format: spool.clip_path.name}})
            finally:  # The clip is whole, and a line that did not fit is written with the next.
                path.unlink()
    path.unlink(missing_ok=True)


def finish_spools(folder: Path, before: int | None = None) -> None:
    """Finish the clips that a run left open when it was killed. No run may be writing to the folder."""
    if not (spools := sorted(folder.glob(f".*{SPOOL}"))):
        return
    lines = read_log(folder / CLIPS) if (folder / CLIPS).exists() else ()
    listed = {name for line in lines for name in line["files"].values()}
    with closing(Log(folder / CLIPS)) as log:
        for path in spools:
            finish_spool(path, log, before, listed)


def _line(spool: Spool) -> dict[str, Any]:
    numbers, probe = spool.numbers, spool.heading and spool.heading.probe
    return {"first_frame": numbers[0], "last_frame": numbers[-1], "frames": len(numbers), "probe": probe}
