"""The output folder: each frame's files, the clips, and the logs that name them."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import msgspec

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.files import PARTIAL, WriteBehind, atomic_open, atomic_write
from usct_edge.runtime.core.manifest import FORMAT_VERSION
from usct_edge.runtime.engines.outcome import Outcome, Served
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.models.registry import MODELS
from usct_edge.runtime.probes.probe import Probe
from usct_edge.runtime.writers.clip import OpenClip
from usct_edge.runtime.writers.formats import ClipFormat, FileFormat, Format
from usct_edge.runtime.writers.log import CLIPS, LOG, SETTINGS, Log, read_log

LONGEST_STEM_BYTES = 200  # so that a result's name fits wherever its input's did


def clear(folder: Path, overwrite: bool, inputs: Sequence[Path] = ()) -> None:
    """Raise UsctError if a folder has earlier results or, with `overwrite`, delete the files that its logs list.

    The clip log and partial files are deleted too. Raises UsctError if one of the `inputs` could be replaced.
    """
    endings = (re.escape(kind.ending) for model in MODELS.values() for kind in model().formats().values())
    result_name = re.compile(rf".*_\d{{6,}}({'|'.join(endings)})|\.[0-9a-f]{{32}}{PARTIAL}", re.DOTALL)
    existing = {
        path.name
        for path in folder.glob("*")
        if path.name in (LOG, CLIPS, SETTINGS) or result_name.fullmatch(path.name)
    }
    if at_risk := {(folder / name).resolve() for name in existing} & {path.resolve() for path in inputs}:
        raise UsctError(
            f"The input {min(at_risk)} is among the results that this run would replace. Choose another --output."
        )
    if existing and not overwrite:
        raise UsctError(
            f"{folder} already holds results, such as {max(existing)}. Choose another --output, or pass --overwrite."
        )
    listed = {
        name for log in existing & {LOG, CLIPS} for line in read_log(folder / log) for name in line["files"].values()
    }
    for name in existing:
        if name in listed or name == CLIPS or name.endswith(PARTIAL):
            (folder / name).unlink()


class OutputFolder:
    """The writer of a run's files and logs. A line is written after its files, so every logged file is complete.

    A `live` run cannot wait for a disk to be fixed, so it counts each failed write and continues.
    """

    def __init__(
        self,
        folder: Path,
        formats: Mapping[str, Format],
        model: Model[Any],
        probe: str | None = None,
        live: bool = False,
    ) -> None:
        self.folder = folder
        self.formats = formats
        self.live = live
        self.unsaved = 0  # failed writes
        self.fault = ""  # the reason, for as long as writes are failing
        backend = model.engine.backend
        settings = {"format_version": FORMAT_VERSION, "model": backend.digest, "backend": backend.name, "probe": probe}
        self._log = Log(folder / LOG)
        self._clip_log = Log(folder / CLIPS)
        self._write_behind = WriteBehind()
        self._probes_with_clips: list[Probe] = []  # the probes that may have open clips
        with self._handling_write_errors([]):
            atomic_write(folder / SETTINGS, msgspec.json.format(msgspec.json.encode(settings | model.run_settings)))
            self._log.flush()

    def write(self, outcome: Outcome, probe: Probe | None) -> None:
        """Write a frame's log line. For a served frame, first write its files and add it to its probe's clips."""
        for retired in [each for each in self._probes_with_clips if each.is_retired and each is not probe]:
            self._finish_clips(retired)
        files: dict[str, str] = {}
        faults: list[str] = []
        if isinstance(outcome, Served) and probe is not None:
            for name, kind in self.formats.items():
                with self._handling_write_errors(faults):
                    if isinstance(kind, ClipFormat):
                        self._add_to_clip(probe, name, kind, kind.subject(outcome))
                    else:
                        files[name] = self._write_file(kind, kind.subject(outcome))
        with self._handling_write_errors(faults):
            self._log.append(outcome.line() | {"files": files} | ({"unsaved": faults[0]} if faults else {}))
        if isinstance(outcome, Served) and not faults:
            self.fault = ""

    def close(self) -> None:
        """Finish every open clip, and close the logs."""
        for probe in list(self._probes_with_clips):
            self._finish_clips(probe)
        for log in (self._log, self._clip_log):
            with self._handling_write_errors([]):
                log.close()

    def _path(self, served: Served, kind: Format) -> Path:
        stem = PurePath(served.frame.source).stem.encode(errors="replace")[:LONGEST_STEM_BYTES].decode(errors="ignore")
        return self.folder / f"{stem}_{served.ticket.number:06}{kind.ending}"

    def _write_file(self, kind: FileFormat, served: Served) -> str:
        path = self._path(served, kind)
        with atomic_open(path) as stream:
            kind.load()(stream, served)
        self._write_behind.add(path)
        return path.name

    def _add_to_clip(self, probe: Probe, name: str, kind: ClipFormat, served: Served) -> None:
        if probe not in self._probes_with_clips:
            self._probes_with_clips.append(probe)
        if name in probe.clips and probe.clips[name].series != served.series:
            self._finish_clip(probe, name)
        # The clip is removed from `clips` during the write, so that it is abandoned if the write fails.
        clip = probe.clips.pop(name, None) or OpenClip(self._path(served, kind), kind.load(), served)
        has_room = clip.add(served)
        probe.clips[name] = clip
        if not has_room:
            self._finish_clip(probe, name)

    def _finish_clips(self, probe: Probe) -> None:
        self._probes_with_clips.remove(probe)
        for name in list(probe.clips):
            with self._handling_write_errors([]):
                self._finish_clip(probe, name)

    def _finish_clip(self, probe: Probe, name: str) -> None:
        clip = probe.clips.pop(name)
        self._clip_log.append(clip.finish() | {"probe": probe.name, "files": {name: clip.path.name}})

    @contextmanager
    def _handling_write_errors(self, faults: list[str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a full disk, or an image that the format cannot hold
            fault = f"Cannot write to {self.folder}: {getattr(error, 'strerror', None) or error}."
            if not self.live:
                raise UsctError(f"{fault} Check the path, its permissions and the free space.") from error
            if not self.fault:
                logging.getLogger(__name__).error("%s Imaging goes on, but results are not being saved.", fault)
            self.unsaved += 1
            self.fault = fault
            faults.append(fault)
