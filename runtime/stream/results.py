"""The output folder: each frame's files, the clips, and the logs that name them."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import Any

import msgspec

from usct_edge.runtime.engine import Engine
from usct_edge.runtime.errors import UsctError
from usct_edge.runtime.files import PARTIAL, WriteBehind, write_whole, written
from usct_edge.runtime.formats import Format
from usct_edge.runtime.formats.clip import Clip
from usct_edge.runtime.job import Job
from usct_edge.runtime.manifest import FORMAT_VERSION
from usct_edge.runtime.models import MODELS, part
from usct_edge.runtime.stream.log import CLIPS, LOG, SETTINGS, Log, read_log

LONGEST_STEM_BYTES = 200  # so that a result's name fits wherever its input's did


def clear(folder: Path, overwrite: bool, inputs: Sequence[Path] = ()) -> None:
    """Refuse a folder with earlier results or, if asked, remove just the files that its logs list."""
    endings = (re.escape(kind.ending) for model in MODELS for kind in part(model, "engine").formats().values())
    result = re.compile(rf".*_\d{{6,}}({'|'.join(endings)})|\.[0-9a-f]{{32}}{PARTIAL}", re.DOTALL)
    taken = {
        path.name for path in folder.glob("*") if path.name in (LOG, CLIPS, SETTINGS) or result.fullmatch(path.name)
    }
    if at_risk := {(folder / name).resolve() for name in taken} & {path.resolve() for path in inputs}:
        raise UsctError(
            f"The input {min(at_risk)} is among the results that this run would replace. Choose another --output."
        )
    if taken and not overwrite:
        raise UsctError(
            f"{folder} already holds results, such as {max(taken)}. Choose another --output, or pass --overwrite."
        )
    listed = {
        name for log in taken & {LOG, CLIPS} for line in read_log(folder / log) for name in line["files"].values()
    }
    for name in taken:
        if name in listed or name == CLIPS or name.endswith(PARTIAL):
            (folder / name).unlink()


class ResultWriter:
    """A line is written after its files, so whatever a log names is whole.

    A run that is `live` cannot wait for the disk to be mended, so there a failure is counted, and the run goes on.
    """

    def __init__(
        self, folder: Path, formats: Mapping[str, Format], engine: Engine, probe: str | None = None, live: bool = False
    ) -> None:
        self.folder, self.formats, self.live = folder, formats, live
        self.unsaved, self.fault = 0, ""  # failed writes, and the reason while they are failing
        settings = {
            "format_version": FORMAT_VERSION,
            "model": engine.backend.digest,
            "backend": engine.backend.name,
            "probe": probe,
        }
        self._log, self._clip_log = Log(folder / LOG), Log(folder / CLIPS)
        self._behind = WriteBehind()
        self._clips: dict[str, _OpenClip] = {}
        with self._saving([]):
            write_whole(folder / SETTINGS, msgspec.json.format(msgspec.json.encode(settings | engine.settings)))
            self._log.flush()

    def write(self, job: Job) -> None:
        files, faults = {}, list[str]()
        for name, kind in self.formats.items() if job.status == "ok" else ():
            with self._saving(faults):
                if kind.is_clip:
                    self._add_to_clip(name, job.as_written_in(kind))
                    continue
                with written(path := self._path(job, kind)) as stream:
                    kind.load()(stream, job.as_written_in(kind))
                files[name] = path.name
                self._behind.add(path)
        with self._saving(faults):
            self._log.append(job.line() | {"files": files} | ({"unsaved": faults[0]} if faults else {}))
        if job.status == "ok" and not faults:
            self.fault = ""

    def close(self) -> None:
        for name in list(self._clips):
            with self._saving([]):
                self._finish_clip(name)
        for log in (self._log, self._clip_log):
            with self._saving([]):
                log.close()

    def _path(self, job: Job, kind: Format) -> Path:
        stem = PurePath(job.source).stem.encode(errors="replace")[:LONGEST_STEM_BYTES].decode(errors="ignore")
        return self.folder / f"{stem}_{job.number:06}{kind.ending}"

    def _add_to_clip(self, name: str, job: Job) -> None:
        if name in self._clips and self._clips[name].series != job.series:
            self._finish_clip(name)
        # It is out of `_clips` while it is written to, so that one that fails is given up.
        clip = self._clips.pop(name, None) or _OpenClip(self._path(job, self.formats[name]), self.formats[name], job)
        has_room, self._clips[name] = clip.add(job), clip
        if not has_room:
            self._finish_clip(name)

    def _finish_clip(self, name: str) -> None:
        clip = self._clips.pop(name)
        self._clip_log.append(clip.finish() | {"files": {name: clip.path.name}})

    @contextmanager
    def _saving(self, faults: list[str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a full disk, or an image that the format cannot hold
            fault = f"Cannot write to {self.folder}: {getattr(error, 'strerror', None) or error}."
            if not self.live:
                raise UsctError(f"{fault} Check the path, its permissions and the free space.") from error
            if not self.fault:
                logging.getLogger(__name__).error("%s Imaging goes on, but results are not being saved.", fault)
            self.unsaved, self.fault = self.unsaved + 1, fault
            faults.append(fault)


class _OpenClip:
    def __init__(self, path: Path, kind: Format, first: Job) -> None:
        self.path, self.series, self.count = path, first.series, 0
        self.first = self.last = first.number
        with ExitStack() as file:
            self.clip: Clip = kind.load()(file.enter_context(written(path)), first)
            self.file = file.pop_all()

    def add(self, job: Job) -> bool:
        with self.file as file:
            has_room = self.clip.add(job)
            self.file, self.last, self.count = file.pop_all(), job.number, self.count + 1
        return has_room

    def finish(self) -> dict[str, Any]:
        with self.file:
            self.clip.finish()
        return {"first_frame": self.first, "last_frame": self.last, "frames": self.count}
