"""What ends a run: its input, a fault, or a signal."""

import signal
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
SAME_REQUEST_S = 1.0  # `timeout` and some supervisors signal a process, and then its group


class Shutdown:
    """Inside it, the first of the SIGNALS ends the run in good order, and a later one ends it at once."""

    def __init__(self) -> None:
        self.stopping = threading.Event()  # for sources to watch
        self._first_at = 0.0
        self._causes: SimpleQueue[bool] = SimpleQueue()  # the one queue that a signal handler may safely use

    def __enter__(self) -> "Shutdown":
        # nohup asks for SIGHUP to be ignored.
        heeded = (number for number in SIGNALS if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN)
        self._before = {number: signal.signal(number, self._signalled) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def end(self) -> None:
        self._causes.put(False)

    def wait(self) -> bool:
        """Returns whether it was a signal."""
        while True:
            # A signal that reaches another thread does not wake this one, which alone can run its handler.
            with suppress(Empty):
                signalled = self._causes.get(timeout=0.1)
                self.stopping.set()
                return signalled

    def _signalled(self, number: int, _: object) -> None:
        self._first_at = self._first_at or time.monotonic()
        if time.monotonic() > self._first_at + SAME_REQUEST_S:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._causes.put(True)
