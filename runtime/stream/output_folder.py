"""The output folder: each frame's files, the clips, and the logs that name them."""

import logging
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import msgspec

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.files import WriteBehind, atomic_open, atomic_write
from usct_edge.runtime.core.manifest import FORMAT_VERSION
from usct_edge.runtime.engines.outcome import Outcome, Served, Unserved
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.probes.probe import Probe
from usct_edge.runtime.stream.clips import finish_spool, finish_spools
from usct_edge.runtime.stream.journal import Journal
from usct_edge.runtime.stream.ownership import Resumes, result_files
from usct_edge.runtime.writers import rotation
from usct_edge.runtime.writers.clip import Heading, OpenClip
from usct_edge.runtime.writers.formats import ClipFormat, FileFormat, Format
from usct_edge.runtime.writers.log import CLIPS, LOG, SETTINGS, Log

RETRY_CLIPS_AFTER_S = 30.0
LONGEST_STEM_BYTES = 200  # so that a result's name fits wherever its input's did


class OutputFolder:
    """The writer of a run's files and logs. A line is written after its files, so every logged file is complete.

    A `live` run cannot wait for a disk to be fixed, so it counts each failed write and continues. Its log is rotated.
    A run that `resumes` keeps a journal, and goes on from where the last run in this folder stopped.
    `watched` is its input folder, if it has one.
    """

    def __init__(
        self,
        folder: Path,
        formats: Mapping[str, Format],
        model: Model[Any],
        probe: str | None = None,
        live: bool = False,
        resumes: Resumes | None = None,
        watched: Path | None = None,
    ) -> None:
        self.folder = folder
        self.formats = formats
        self.model = model
        self.live = live
        self.unsaved = 0  # failed writes
        self.fault = ""  # the reason, for as long as writes are failing
        self.journal: Journal | None = None
        self.first_number = 0  # of this run's first frame
        self._log = Log(folder / LOG)
        self._clip_log = Log(folder / CLIPS)
        self._write_behind = WriteBehind()
        self._probes_with_clips: list[Probe] = []  # the probes that may have open clips
        self._unfinished: list[Path] = []  # the spools of clips that the disk had no room for
        self._retry_clips_at = 0.0
        self._folding = ThreadPoolExecutor(1)
        backend = model.engine.backend
        settings = {"format_version": FORMAT_VERSION, "model": backend.digest, "backend": backend.name, "probe": probe}
        settings |= model.run_settings | {"resumes": resumes}
        with self._handling_write_errors([]):
            atomic_write(folder / SETTINGS, msgspec.json.format(msgspec.json.encode(settings)))
            self._log.flush()
        if resumes is not None:
            self._resume(watched)

    def write(self, outcome: Outcome, probe: Probe | None) -> None:
        """Write a frame's log line. For a served frame, first write its files and add it to its probe's clips."""
        files: dict[str, str] = {}
        errors: list[Exception] = []
        if isinstance(outcome, Served) and probe is not None:
            for name, kind in self.formats.items():
                with self._handling_write_errors(errors):
                    if isinstance(kind, ClipFormat):
                        self._add_to_clip(probe, name, kind, kind.subject(outcome))
                    else:
                        files[name] = self._write_file(kind, kind.subject(outcome))
        line = outcome.line() | {"files": files}
        if errors:
            line["unsaved"] = self._described(errors[0])
        if outcome.frame.checksum and not _is_worth_retrying(outcome, errors):
            line["checksum"] = outcome.frame.checksum
        self._write_line(line, errors)
        # Clips are finished after the line. After a kill, a clip must not hold a frame that will be taken again.
        self._finish_ended_clips(outcome, probe)
        if self._unfinished and time.monotonic() > self._retry_clips_at:
            self._retry_unfinished()
        if isinstance(outcome, Served) and not errors and not self._unfinished:
            self.fault = ""

    def close(self) -> None:
        """Finish every open clip, and close the logs."""
        self._retry_unfinished()
        for probe in self._probes_with_clips:
            for name in list(probe.clips):
                self._finish_clip(probe, name)
        self._folding.shutdown()
        for log in (self._log, self._clip_log, self.journal):
            if log is not None:
                with self._handling_write_errors([]):
                    log.close()

    def _resume(self, watched: Path | None) -> None:
        """Open the journal, and clear up after the frame that was being written if the last run was killed."""
        self.journal = Journal(self.folder)
        unlogged = self.first_number = self.journal.next_frame
        with self._handling_write_errors([]):
            finish_spools(self.folder, before=unlogged)
        later = [found for found in result_files(self.folder) if found[2] >= unlogged]
        stems = {_stem(path.name) for path in watched.iterdir()} if later and watched else set()
        for path, stem, number in later:
            if number == unlogged and stem in stems:
                path.unlink()  # Its frame has no line, and is about to be taken again.
            else:
                self.first_number = max(self.first_number, number + 1)

    def _write_line(self, line: dict[str, Any], errors: list[Exception]) -> None:
        with self._handling_write_errors(errors):
            self._log.append(line)
        if self.journal is not None:
            with self._handling_write_errors(errors):
                self.journal.record(line)
        if self.live and self._log.size >= rotation.SEGMENT_BYTES and not self._log.held:
            with self._handling_write_errors(errors):
                self._log.close()
                self._log.path.rename(rotation.segment_path(self.folder, line["frame"]))
                self._log.flush()
                self._folding.submit(self._fold)

    def _fold(self) -> None:
        with self._handling_write_errors([]):
            rotation.fold_old_segments(self.folder, self.model.summarise_log)

    def _path(self, served: Served, kind: Format) -> Path:
        return self.folder / f"{_stem(served.frame.source)}_{served.ticket.number:06}{kind.ending}"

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
        if name not in probe.clips:
            heading = Heading(self.model.engine.manifest.kind, name, probe.name)
            probe.clips[name] = OpenClip(self._path(served, kind), heading, kind.load()(), served)
        probe.clips[name].add(served)

    def _finish_ended_clips(self, outcome: Outcome, current: Probe | None) -> None:
        """Finish the clips that are full, whose cine has just ended, or whose probe has left memory."""
        ended = outcome.frame.recording if outcome.frame.ends_recording else ""
        for probe in self._probes_with_clips:
            for name, clip in list(probe.clips.items()):
                if clip.is_full or (ended and clip.recording == ended) or (probe.is_retired and probe is not current):
                    self._finish_clip(probe, name)
        self._probes_with_clips = [probe for probe in self._probes_with_clips if probe.clips]

    def _finish_clip(self, probe: Probe, name: str) -> None:
        clip = probe.clips.pop(name)
        clip.close()
        self._finish_spool(clip.spool)

    def _finish_spool(self, path: Path) -> None:
        with self._handling_write_errors([]):
            finish_spool(path, self._clip_log)
        if path.exists():
            self._unfinished.append(path)
            self._retry_clips_at = time.monotonic() + RETRY_CLIPS_AFTER_S

    def _retry_unfinished(self) -> None:
        paths, self._unfinished = self._unfinished, []
        for path in paths:
            self._finish_spool(path)

    def _described(self, error: Exception) -> str:
        return f"Cannot write to {self.folder}: {getattr(error, 'strerror', None) or error}."

    @contextmanager
    def _handling_write_errors(self, errors: list[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a full disk, or an image that the format cannot hold
            fault = self._described(error)
            if not self.live:
                raise UsctError(f"{fault} Check the path, its permissions and the free space.") from error
            if not self.fault:
                logging.getLogger(__name__).error("%s Imaging goes on, but results are not being saved.", fault)
            self.unsaved += 1
            self.fault = fault
            errors.append(error)


def _stem(source: str) -> str:
    return PurePath(source).stem.encode(errors="replace")[:LONGEST_STEM_BYTES].decode(errors="ignore")


def _is_worth_retrying(outcome: Outcome, errors: list[Exception]) -> bool:
    """Return whether the disk or the run failed a frame that would otherwise have had a result."""
    was_cut_off = isinstance(outcome, Unserved) and outcome.fault.code is Code.RUN_STOPPED
    return was_cut_off or any(isinstance(error, OSError) for error in errors)
