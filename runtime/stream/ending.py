"""What ends a run: its input, a fault, or a signal."""

import signal
import threading
from queue import SimpleQueue

SIGNALS = signal.SIGINT, signal.SIGTERM


class Ending:
    """Inside it, the first SIGINT or SIGTERM ends the run in good order, and a second ends it at once."""

    def __init__(self) -> None:
        self.stopping = threading.Event()  # for sources to watch
        self._causes: SimpleQueue[bool] = SimpleQueue()  # the one queue that a signal handler may safely use

    def __enter__(self) -> "Ending":
        self._before = {number: signal.signal(number, self._signalled) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def end(self) -> None:
        self._causes.put(False)

    def wait(self) -> bool:
        """Returns whether it was a signal."""
        signalled = self._causes.get()
        self.stopping.set()
        return signalled

    def _signalled(self, number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        self._causes.put(True)
