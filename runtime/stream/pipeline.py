"""Reading, inference and writing, each in a thread of its own with a bounded queue before it.

Every frame is numbered as it enters, and leaves in that order with its outcome. When the queue is full, a recorded
frame waits for room, while a live frame replaces the oldest waiting live frame, which is dropped.
"""

import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from queue import Queue

from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code, Fault
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.engines.outcome import Outcome, Ticket, unserved
from usct_edge.runtime.probes.probe import Probe
from usct_edge.runtime.probes.roster import Roster
from usct_edge.runtime.stream.shutdown import Shutdown

DEPTH = 2  # the queue depth before the engine, and before the writer
MAX_QUEUED = 1000  # including rejected and dropped frames, which only wait to be logged
READER_TIMEOUT_S = 1.0  # for a source to stop; a source that is blocked on a pipe never does
OVERTAKEN = Fault(Code.OVERTAKEN, "A newer frame arrived while the engine was busy.")

WriteOutcome = Callable[[Outcome, Probe | None], None]  # The probe is None for a frame that was refused on entry.


class Closed(UsctError):
    """The frame was submitted after the run had ended."""


@dataclass
class _Entry:
    """A frame in the queue."""

    frame: Frame
    ticket: Ticket
    probe: Probe | None
    outcome: Future[Outcome] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.outcome.set_running_or_notify_cancel()  # A caller that gives up cannot take the frame out of the log.

    def refuse(self, fault: Fault) -> None:
        """Resolve the outcome with a fault, and free the frame's samples."""
        self.frame = self.frame.without_samples()
        self.outcome.set_result(unserved(self.frame, self.ticket, fault))


class Pipeline:
    """The threads and queues that take frames through the engine to the writer. Use it as a context manager.

    `watchers` get each outcome in the engine's thread, so they must be fast. `write` then gets it in its own thread.
    """

    def __init__(self, roster: Roster, write: WriteOutcome, shutdown: Shutdown, first_number: int = 0) -> None:
        self.roster = roster
        self.shutdown = shutdown
        self.run = uuid.uuid4()
        self.watchers: list[Callable[[Outcome], None]] = []
        self.counts: Counter[str] = Counter(dict.fromkeys(("ok", "degraded", "rejected", "dropped"), 0))
        self.first_number = first_number
        self.taken = 0
        self.error: Exception | None = None
        self._write = write
        self._inbox: deque[_Entry] = deque()
        self._outbox: Queue[_Entry | None] = Queue(DEPTH)
        self._changed = threading.Condition()
        self._is_closed = self._is_engine_busy = False
        self._entering = 0  # frames that are waiting for room in the inbox
        self._readers: list[threading.Thread] = []

    def __enter__(self) -> "Pipeline":
        self._workers = [_start_thread(self._infer_all), _start_thread(self._write_all)]
        return self

    def __exit__(self, *_: object) -> None:
        """Finish the queued frames, and raise the first error from any thread."""
        self.shutdown.stopping.set()
        for reader in self._readers:
            reader.join(READER_TIMEOUT_S)
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()
        if self.error is not None:
            raise self.error

    def feed(self, frames: Iterable[Frame]) -> None:
        """Submit these frames from a new thread. The run ends when they are exhausted."""
        self._readers.append(_start_thread(lambda: self._read_all(frames)))

    def submit(self, frame: Frame) -> Future[Outcome]:
        """Number and queue a frame, and return a future of its outcome. Raises Closed if the run has ended.

        A probe that is not in memory is loaded here, in the caller's thread, so that the engine never waits for it.
        """
        probe = None
        fault = frame.fault
        if fault is None:
            try:
                probe = self.roster.in_use(frame.probe, frame.grid)
            except FrameError as error:
                fault = error.fault
        with self._changed:
            self._wait_for_room(fault is None and not frame.is_live)
            if frame.is_timed_on_entry:
                frame = replace(frame, time_s=time.monotonic())
            entry = _Entry(
                frame, Ticket(self.run, self.first_number + self.taken, self.roster.model.engine.backend.digest), probe
            )
            self.taken += 1
            self._inbox.append(entry)
            if fault is not None:
                entry.refuse(fault)
            # An idle engine is about to take one of the frames that wait.
            for overtaken in self._waiting(is_live=True)[: -DEPTH if self._is_engine_busy else -DEPTH - 1]:
                overtaken.refuse(OVERTAKEN)
            self._changed.notify_all()
        return entry.outcome

    def _wait_for_room(self, is_recorded: bool) -> None:
        if self._is_closed:
            raise Closed("The service is stopping.")
        self._entering += 1
        self._changed.wait_for(
            lambda: len(self._inbox) < MAX_QUEUED and not (is_recorded and len(self._waiting(is_live=False)) >= DEPTH)
        )
        self._entering -= 1

    def _waiting(self, is_live: bool) -> list[_Entry]:
        return [entry for entry in self._inbox if entry.frame.is_live == is_live and not entry.outcome.done()]

    def _read_all(self, frames: Iterable[Frame]) -> None:
        try:
            with suppress(Closed):
                for frame in frames:
                    if self.shutdown.stopping.is_set() and frame.is_live:
                        break
                    self.submit(frame)
                    if self.shutdown.stopping.is_set():
                        break
        except Exception as error:
            self._fail(error)
        self.shutdown.end()

    def _next(self) -> _Entry | None:
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or (self._is_closed and not self._entering))
            self._changed.notify_all()
            self._is_engine_busy = True
            return self._inbox.popleft() if self._inbox else None

    def _infer_all(self) -> None:
        for entry in iter(self._next, None):
            outcome = entry.outcome.result() if entry.outcome.done() else self._outcome_of(entry)
            self.counts[outcome.counted_as] += 1
            try:
                for watch in self.watchers:
                    watch(outcome)
            except Exception as error:
                self._fail(error)
            self._is_engine_busy = False
            if not entry.outcome.done():
                entry.outcome.set_result(outcome)
            self._outbox.put(entry)
        self._outbox.put(None)

    def _outcome_of(self, entry: _Entry) -> Outcome:
        """Serve or reject a frame. If the engine itself has failed, end the run and drop the frame."""
        try:
            if self.error is None:
                return self._serve(entry)
        except Exception as error:
            self._fail(error)
        return unserved(entry.frame, entry.ticket, Fault(Code.RUN_STOPPED, f"The run stopped: {self.error}"))

    def _serve(self, entry: _Entry) -> Outcome:
        assert entry.probe is not None
        try:
            return entry.probe.serve(entry.frame, entry.ticket)
        except FrameError as error:
            return unserved(entry.frame, entry.ticket, error.fault, error.health)
        except UsctError:
            raise  # This error comes from the engine itself, and would affect every frame.
        except Exception as error:  # A frame may be too large for the memory, for example.
            self.roster.model.engine.self_test()
            problem = f"The engine failed on this frame, and still passes its self-test: {error!r:.300}"
            return unserved(entry.frame, entry.ticket, Fault(Code.ENGINE_FAILED, problem))

    def _write_all(self) -> None:
        entries = iter(self._outbox.get, None)
        try:
            for entry in entries:
                self._write(entry.outcome.result(), entry.probe)
        except Exception as error:
            self._fail(error)
            deque(entries, 0)  # Drain the queue, so that the engine never blocks on a failed writer.

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.shutdown.end()


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
