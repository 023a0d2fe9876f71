"""Reading, inference and writing, each in a thread of its own with a bounded queue before it.

Every frame is numbered as it enters and leaves in that order, with a result or a reason. A recorded frame waits for
room. A live one takes the place of the oldest that is still waiting, which goes on as a line for the log.
"""

import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from queue import Queue
from typing import Any

from usct_edge.runtime.errors import FrameError, UsctError
from usct_edge.runtime.job import Job
from usct_edge.runtime.stream.ending import Ending
from usct_edge.runtime.updates.keeper import Keeper

DEPTH = 2  # frames before the engine, and results before the writer
MOST_QUEUED = 1000  # with those that are only lines
READER_PATIENCE_S = 1.0  # for a source to notice the end, which one that waits on a pipe never does


class Closed(UsctError):
    """The frame came too late to be taken."""


class Pipeline:
    """`watchers` see each frame as soon as the engine is done with it, and must be quick. `write` sees it next."""

    def __init__(self, keeper: Keeper, write: Callable[[Job], None], ending: Ending) -> None:
        self.keeper, self.ending, self.run = keeper, ending, uuid.uuid4()
        self.watchers: list[Callable[[Job], None]] = []
        self.counts: Counter[str] = Counter(dict.fromkeys(("ok", "degraded", "rejected", "dropped"), 0))
        self.taken = 0
        self.error: Exception | None = None
        self._write, self._closed, self._entering = write, False, 0
        self._inbox, self._changed = deque[Job](), threading.Condition()
        self._outbox: Queue[Job | None] = Queue(DEPTH)
        self._series: Hashable = None
        self._memory: list[Any] = []
        self._in_engine = False
        self._readers: list[threading.Thread] = []

    def __enter__(self) -> "Pipeline":
        self._workers = [_started(self._infer_all), _started(self._write_all)]
        return self

    def __exit__(self, *_: object) -> None:
        """Finishes the frames in hand."""
        self.ending.stopping.set()
        for reader in self._readers:
            reader.join(READER_PATIENCE_S)
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()
        if self.error is not None:
            raise self.error

    def feed(self, jobs: Iterable[Job]) -> None:
        """Read these in the background. The run ends with them."""
        self._readers.append(_started(lambda: self._read_all(jobs)))

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                raise Closed("The service is stopping.")
            self._entering += 1
            waits = job.status == "waiting" and not job.live
            self._changed.wait_for(
                lambda: len(self._inbox) < MOST_QUEUED and not (waits and len(self._waiting(live=False)) >= DEPTH)
            )
            self._entering -= 1
            job.run, job.number, job.model = self.run, self.taken, self.keeper.engine.backend.digest
            self.taken += 1
            self._inbox.append(job)
            if job.status != "waiting":
                job.settled.set_result(None)
            for overtaken in self._waiting(live=True)[: -DEPTH - (not self._in_engine)]:
                overtaken.drop("A newer frame arrived while the engine was busy.").settled.set_result(None)
            self._changed.notify_all()

    def _waiting(self, live: bool) -> list[Job]:
        return [job for job in self._inbox if job.status == "waiting" and job.live == live]

    def _read_all(self, jobs: Iterable[Job]) -> None:
        try:
            with suppress(Closed):
                for job in jobs:
                    if self.ending.stopping.is_set() and job.live:
                        break
                    self.submit(job)
                    if self.ending.stopping.is_set():
                        break
        except Exception as error:
            self._fail(error)
        self.ending.end()

    def _next(self) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or (self._closed and not self._entering))
            self._changed.notify_all()
            self._in_engine = True
            return self._inbox.popleft() if self._inbox else None

    def _infer_all(self) -> None:
        for job in iter(self._next, None):
            try:
                if job.status == "waiting" and self.error is None:
                    self._infer(job)
            except Exception as error:
                self._fail(error)
            if job.status == "waiting":
                job.drop(f"The run stopped: {self.error}")
            self.counts[job.outcome] += 1
            try:
                for watch in self.watchers:
                    watch(job)
            except Exception as error:
                self._fail(error)
            self._in_engine = False
            if not job.settled.done():
                job.settled.set_result(None)
            self._outbox.put(job)
        self._outbox.put(None)

    def _infer(self, job: Job) -> None:
        assert job.frame is not None
        try:
            engine, weights = self.keeper.serving(job.probe)
            job.accept(engine(job.frame), weights)
        except FrameError as error:
            job.reject(error)
        except UsctError:
            raise  # the engine's own, which would spoil every frame
        except Exception as error:  # such as a frame too large for the memory
            self.keeper.engine.self_test()
            job.reject(FrameError(f"The engine failed on this frame, and still passes its self-test: {error!r:.300}"))
        else:
            if job.recording or job.time_s is not None:  # Otherwise, files of one frame are strangers to each other.
                if job.series != self._series:
                    self._series, self._memory = job.series, []
                job.result = engine.in_series(job.result, self._memory)
            self.keeper.remember(job)

    def _write_all(self) -> None:
        jobs = iter(self._outbox.get, None)
        try:
            for job in jobs:
                self._write(job)
        except Exception as error:
            self._fail(error)
            deque(jobs, 0)  # so that the engine never waits for a writer that has gone

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.ending.end()


def _started(work: Callable[[], None]) -> threading.Thread:
    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread
