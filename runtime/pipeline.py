"""Files through an engine to a writer, one frame at a time. A bad frame or file never stops the rest."""

import sys
from contextlib import ExitStack
from pathlib import Path

from tqdm import tqdm

from usct_edge.runtime.engine import Engine
from usct_edge.runtime.errors import FrameError, UsctError
from usct_edge.runtime.frames import Frames
from usct_edge.runtime.results import ResultWriter

REASONS_SHOWN = 10  # The log has them all.


def process(files: list[Path], key: str | None, axes: str | None, engine: Engine, writer: ResultWriter) -> None:
    with tqdm(total=len(files), unit="frame", leave=False, disable=None) as bar:
        for path in files:
            with ExitStack() as opened:
                try:
                    frames = opened.enter_context(engine.open_frames(path, key, axes))
                except UsctError as error:
                    _reject(writer, path, None, error)
                    bar.update()
                    continue
                bar.total += len(frames) - 1
                for index in range(len(frames)):
                    _process_frame(frames, index, engine, writer)
                    bar.update()


def _process_frame(frames: Frames, index: int, engine: Engine, writer: ResultWriter) -> None:
    try:
        frame = frames[index]
    except UsctError as error:
        return _reject(writer, frames.path, index, error)
    try:
        result = engine(frame)
    except FrameError as error:  # Any other error is the engine's, and would spoil every frame.
        return _reject(writer, frames.path, index, error)
    return writer.accept(frames.path, index, result, frames.grid)


def _reject(writer: ResultWriter, path: Path, index: int | None, error: UsctError) -> None:
    if writer.counts["rejected"] < REASONS_SHOWN:
        tqdm.write(f"Rejected: {error}" if index is None else f"Rejected frame {index} of {path}: {error}", sys.stderr)
    writer.reject(path, index, error)
