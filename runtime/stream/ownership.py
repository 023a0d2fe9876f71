"""Which folder a run writes to, the lock that makes it the only writer, and what becomes of earlier results there."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from fasteners import InterProcessLock

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.files import clear_abandoned, require_writable
from usct_edge.runtime.core.manifest import Manifest, sha256
from usct_edge.runtime.models.registry import MODELS
from usct_edge.runtime.stream.clips import finish_spools
from usct_edge.runtime.stream.journal import JOURNAL
from usct_edge.runtime.writers.clip import SPOOL
from usct_edge.runtime.writers.log import CLIPS, LOG, SETTINGS, read_log
from usct_edge.runtime.writers.rotation import SEGMENT, SUMMARY

LOCK = ".lock"
DEFAULT_FOLDER = "out"


class Resumes(msgspec.Struct, frozen=True):
    """What a later run must share with this one to go on in its folder. `run.json` holds it."""

    watched: str | None  # the watched folder, as a file URL; None for a service with no other input
    frames: str  # a hash of which frames the model takes

    @classmethod
    def of(cls, watched: Path | None, manifest: Manifest) -> "Resumes":
        """Return what identifies a run that watches this folder, or else serves HTTP, with such a model."""
        folder = None if watched is None else Path(os.path.realpath(watched)).as_uri()
        return cls(folder, sha256(msgspec.json.encode(manifest.frame_spec))[:16])


class _Settings(msgspec.Struct):
    resumes: Resumes | None = None


@contextmanager
def owned_folder(
    folder: Path | None, overwrite: bool, resumes: Resumes | None = None, inputs: Sequence[Path] = ()
) -> Iterator[Path]:
    """Lock an output folder, and yield it once it is ready to be written to. Raises UsctError if it cannot be had.

    Earlier results stay if this run `resumes` theirs, and are deleted with `overwrite`. Any others are refused. With no
    `folder`, it is the latest default folder that the run resumes, or else a new one.
    """
    if folder is None:
        folder, lock = _default_folder(None if overwrite else resumes)
    elif (lock := _locked(folder)) is None:
        raise UsctError(f"Another run is writing to {folder}. Stop it first, or choose another --output.")
    try:
        clear_abandoned(folder)
        if overwrite or resumes is None or _resumes_of(folder) != resumes:
            _require_empty(folder, overwrite, inputs)
        yield folder
    finally:
        lock.release()


def result_files(folder: Path) -> Iterator[tuple[Path, str, int]]:
    """Yield each file that is named like a result, with its source's stem and its frame's number."""
    for path in folder.iterdir():
        # The first test saves loading every model's formats for a folder that has no results.
        if re.search(r"_\d{6}", path.name) and (found := _result_name().fullmatch(path.name)):
            yield path, found[1], int(found[2])


@cache
def _result_name() -> re.Pattern[str]:
    endings = (re.escape(kind.ending) for model in MODELS.values() for kind in model().formats().values())
    return re.compile(rf"(.*)_(\d{{6,}})(?:{'|'.join(endings)})", re.DOTALL)


def _locked(folder: Path) -> Any:
    """Return the folder's lock, acquired, or None if another run holds it. The system frees it when a process dies."""
    require_writable(folder / LOCK)
    folder.mkdir(parents=True, exist_ok=True)
    lock = InterProcessLock(folder / LOCK)
    return lock if lock.acquire(blocking=False) else None


def _default_folder(resumes: Resumes | None) -> tuple[Path, Any]:
    named = (path for path in Path().glob(f"{DEFAULT_FOLDER}*") if re.fullmatch(rf"{DEFAULT_FOLDER}(-\d+)?", path.name))
    for folder in sorted(named, key=lambda path: (len(path.name), path.name), reverse=True) if resumes else ():
        if _resumes_of(folder) == resumes and (lock := _locked(folder)):
            return folder, lock
    for number in count(1):
        folder = Path(DEFAULT_FOLDER if number == 1 else f"{DEFAULT_FOLDER}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()  # Of several runs that start together, only one can make each folder.
            if lock := _locked(folder):
                break
    return folder, lock


def _resumes_of(folder: Path) -> Resumes | None:
    try:
        return msgspec.json.decode((folder / SETTINGS).read_bytes(), type=_Settings).resumes
    except (OSError, msgspec.DecodeError):
        return None  # It is no run's folder, so it cannot be resumed.


def _require_empty(folder: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    """Refuse earlier results or, with `overwrite`, delete the run's own records and the files that its logs list."""
    names = {path.name for path in folder.iterdir()}
    logs = {name for name in names if name in (LOG, CLIPS) or SEGMENT.fullmatch(name)}
    records = logs | {name for name in names if name in (SETTINGS, SUMMARY) or name.startswith(JOURNAL)}
    spools = {name for name in names if name.startswith(".") and name.endswith(SPOOL)}
    results = {path.name for path, _, _ in result_files(folder)}
    if at_risk := {os.path.realpath(folder / name) for name in results} & set(map(os.path.realpath, inputs)):
        raise UsctError(
            f"The input {min(at_risk)} is among the results that this run would replace. Choose another --output."
        )
    if (records or results) and not overwrite:
        finish_spools(folder)
        raise UsctError(
            f"{folder} already holds results, such as {max(records | results)}. Choose another --output, or pass "
            "--overwrite to delete them."
        )
    listed = {name for log in logs for line in read_log(folder / log) for name in line["files"].values()}
    for name in (*results & listed, *spools, *records):
        (folder / name).unlink()
