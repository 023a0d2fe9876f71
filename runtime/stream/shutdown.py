"""The end of a run, caused by the end of its input, a fault or a signal."""

import signal
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
SAME_REQUEST_S = 1.0  # Signals this close are one request: `timeout` and some supervisors also signal the group.


class Shutdown:
    """A context manager in which the first of the SIGNALS ends the run gracefully, and a later one kills it."""

    def __init__(self) -> None:
        self.stopping = threading.Event()  # for sources to watch
        self._first_signal_at = 0.0
        self._causes: SimpleQueue[bool] = SimpleQueue()  # the one queue that a signal handler may safely use

    def __enter__(self) -> "Shutdown":
        # nohup asks for SIGHUP to be ignored.
        handled = (
            number for number in SIGNALS if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
        )
        self._previous_handlers = {number: signal.signal(number, self._on_signal) for number in handled}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def end(self) -> None:
        """Ask for the run to end. Any thread may call this."""
        self._causes.put(False)

    def wait(self) -> bool:
        """Block until the run should end, set `stopping`, and return whether a signal was the cause."""
        while True:
            # Poll, because only this thread runs handlers, and a signal to another thread does not wake it.
            with suppress(Empty):
                signalled = self._causes.get(timeout=0.1)
                self.stopping.set()
                return signalled

    def _on_signal(self, number: int, _: object) -> None:
        self._first_signal_at = self._first_signal_at or time.monotonic()
        if time.monotonic() > self._first_signal_at + SAME_REQUEST_S:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._causes.put(True)
