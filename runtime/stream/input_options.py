"""Build the frame source from the command's options."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from threading import Event
from typing import Any

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.models.base import Model
from usct_edge.runtime.readers.frames import Frames, input_files
from usct_edge.runtime.stream import sources
from usct_edge.runtime.stream.journal import Journal
from usct_edge.runtime.stream.watching import Watcher


@dataclass
class Input:
    """The input options of a run: where the frames come from, and how they are timed."""

    path: Path
    key: str | None = None
    axes: str | None = None
    watch: bool = False
    live: bool = False
    replay_hz: float | None = None
    rate_hz: float | None = None
    loop: bool = False
    _single_file: Frames | None = None  # kept open, so that a single input file is opened only once

    @property
    def is_stream(self) -> bool:
        """Whether the frames come from standard input."""
        return str(self.path) == "-"

    @property
    def can_wait(self) -> bool:
        """Whether the input is recorded, so that the run can stop at a fault and be repeated after a fix."""
        return not (self.is_stream or self.watch or self.live or self.replay_hz)

    @property
    def is_timed(self) -> bool:
        """Whether the frames get acquisition times."""
        return bool(self.live or self.replay_hz or self.rate_hz)

    def files(self, model: Model[Any], output: Path | None, opened: ExitStack) -> list[Path]:
        """Validate the options, and return the input files that are known now (none for a stream or a watched folder).

        A single file is opened here, on `opened`, so that a run that can read nothing fails before it replaces earlier
        results.
        """
        if self.loop and (self.is_stream or self.watch or not self.replay_hz):
            raise UsctError("--loop replays files again and again. Pass them as --input, with --replay and a rate.")
        if self.live and not (self.is_stream or self.watch):
            raise UsctError("--live is for --input - and --watch. To run a file as if it were live, pass --replay.")
        if self.watch and not self.path.is_dir():
            raise UsctError(f"--watch needs a folder, and {self.path} is not one. Make it first.")
        if self.is_stream:
            if self.key or self.axes:
                raise UsctError("--key and --axes are for files. Stream each frame as the model takes it.")
            return []
        if output is not None and os.path.realpath(output) == os.path.realpath(self.path):
            raise UsctError("--output is the input folder, where results would be taken for input. Choose another.")
        files = [] if self.watch else input_files(self.path)
        if files == [self.path]:
            self._single_file = opened.enter_context(model.open_frames(self.path, self.key, self.axes))
            if len(self._single_file) == 1:
                self._single_file[0]  # A checksum fails only when its frame is read.
        return files

    def frames(
        self,
        model: Model[Any],
        files: list[Path],
        stopping: Event,
        expect: Callable[[int], None],
        journal: Journal | None,
    ) -> Iterator[Frame]:
        """Return an iterator over the input frames, timed and paced as the options ask.

        `expect` is called with each file's frame count. Setting `stopping` ends folder watching and paced replay.
        A watched folder needs the `journal`.
        """

        def opener(path: Path) -> AbstractContextManager[Frames]:
            return nullcontext(self._single_file) if self._single_file else model.open_frames(path, self.key, self.axes)

        read = partial(sources.from_file, open=opener, expect=expect)
        if self.is_stream:
            frames = sources.from_stream(sources.standard_input(), model)
        elif self.watch:
            assert journal is not None
            frames = iter(Watcher(self.path, opener, journal, stopping))
        elif self.loop:  # A cine that is replayed without end stays one clip.
            looped = chain.from_iterable(map(read, chain.from_iterable(repeat(files))))
            frames = (replace(frame, ends_recording=False) for frame in looped)
        else:
            frames = chain.from_iterable(map(read, files))
        if rate_hz := self.replay_hz or self.rate_hz:
            frames = sources.timed(frames, rate_hz)
        if self.replay_hz:
            frames = sources.paced(frames, stopping)
        return sources.as_live(frames) if self.live or self.replay_hz else frames
