"""Deadlines and limits for the connections of a listening socket, so that no client can hold the service up.

While the service waits for a client, the client has a lag: how far it has fallen behind MIN_BYTES_PER_S. Being faster
earns no credit, so a silent client lags by at least the length of its silence. A connection is cut when its lag reaches
its timeout, or sooner if its place or its memory is needed.
"""

import asyncio
import logging
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from time import monotonic
from typing import Any

from usct_edge.runtime.readers import npy

MAX_CONNECTIONS = 256
MAX_HELD_BYTES = 8 * npy.MAX_BYTES  # of all requests and answers together
MIN_BYTES_PER_S = 100_000
TIMEOUT_S = 10.0
KEEP_ALIVE_S = 60.0  # from an answer to the end of the next request's headers
MIN_SHED_LAG_S = 0.5  # A client that lags by less keeps its place, and a new client waits for one.
SWEEP_INTERVAL_S = 0.25
ROOM_INTERVAL_S = 0.002
SLICE_BYTES = 1 << 18  # Data is written in slices, because whatever the socket does not accept at once is copied.

# The tasks that aiohttp starts for a connection inherit this from the task that accepted it.
CONNECTION: ContextVar["Connection"] = ContextVar("connection")

_warn_once = lru_cache(logging.getLogger(__name__).warning)


def connection_limit() -> int:
    """Return the limit on HTTP connections, which leaves at least half of the file descriptors for other uses."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if descriptors == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, descriptors // 2)


class Connection:
    """One accepted socket, with its client's lag and the memory that is held for it."""

    def __init__(self, accepted: socket.socket, owner: "Connections") -> None:
        self.socket = accepted
        self.is_cut = False
        self._owner = owner
        self._paced_until: float | None = None  # None while the client waits for the service
        self.await_request(TIMEOUT_S)

    @property
    def lag_s(self) -> float:
        """How far the client has fallen behind. It is 0 while the client waits for the service."""
        return 0.0 if self._paced_until is None else monotonic() - self._paced_until

    @property
    def is_awaited(self) -> bool:
        """Whether the service is waiting for the client."""
        return self._paced_until is not None

    def await_request(self, timeout_s: float) -> None:
        """Mark the connection as idle, and start the deadline for any TLS handshake and a request's headers."""
        self.is_idle = True
        self.held_bytes = 0
        self.timeout_s = timeout_s
        self._paced_until = monotonic()

    def await_transfer(self) -> None:
        """Start the deadline for sending a body or reading an answer."""
        self.is_idle = False
        self.timeout_s = TIMEOUT_S
        self._paced_until = monotonic()

    def await_service(self) -> None:
        """Stop the deadline, because the next step is the service's."""
        self.is_idle = False
        self._paced_until = None

    def transferred(self, count: int) -> None:
        """Reduce the lag by the time that `count` bytes may take."""
        if self._paced_until is not None:
            self._paced_until = min(monotonic(), self._paced_until + count / MIN_BYTES_PER_S)

    def hold(self, size: int) -> None:
        """Record that `size` bytes are held for this client. The slowest clients are cut if the total is too large."""
        self.held_bytes = size
        self._owner.limit_memory()

    async def send(self, parts: list[memoryview], write: Callable[[memoryview], Coroutine[Any, Any, None]]) -> None:
        """Pass buffers to `write` in slices, under the deadline for reading them."""
        self.await_transfer()
        self.hold(sum(map(len, parts)))
        for part in parts:
            for start in range(0, len(part), SLICE_BYTES):
                if start:
                    await asyncio.sleep(0)  # A TLS transport learns of a lost connection only through the event loop.
                await write(piece := part[start : start + SLICE_BYTES])
                self.transferred(len(piece))

    def cut(self) -> None:
        """End the connection. Its transport sees a client that has left, even in a TLS handshake, and closes it."""
        self.is_cut = True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Connections:
    """At most `limit` connections of one listening socket. `serve` gives each socket to a transport that closes it."""

    def __init__(self, limit: int, serve: Callable[[Connection], Coroutine[Any, Any, Any]]) -> None:
        self.limit = limit
        self._serve = serve
        self._accepted: list[Connection] = []
        self._tasks: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to tasks.

    @asynccontextmanager
    async def accepting(self, listener: socket.socket) -> AsyncIterator[None]:
        """Accept connections during the block, and then close `listener`. Deadlines hold until the event loop ends."""
        listener.setblocking(False)
        self._start(self._sweep())
        accepting = self._start(self._accept(listener))
        try:
            yield
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            listener.close()

    def limit_memory(self) -> None:
        """Cut the clients that lag most, until the others hold at most MAX_HELD_BYTES."""
        holders = [each for each in self._accepted if each.held_bytes and not each.is_cut]
        excess = sum(each.held_bytes for each in holders) - MAX_HELD_BYTES
        while excess > 0 and (awaited := [each for each in holders if each.is_awaited and not each.is_cut]):
            slowest = max(awaited, key=lambda each: each.lag_s)
            slowest.cut()
            excess -= slowest.held_bytes

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _open(self) -> list[Connection]:
        self._accepted = [each for each in self._accepted if each.socket.fileno() >= 0]
        return self._accepted

    async def _accept(self, listener: socket.socket) -> None:
        # asyncio's own server accepts without limit, and logs a traceback for each attempt that finds no descriptor.
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:  # The client left while it was in the listener's queue.
                continue
            except OSError as error:
                _warn_once("Cannot accept a connection: %s. New clients must wait. Check `ulimit -n`.", error.strerror)
                self._shed()
                await asyncio.sleep(SWEEP_INTERVAL_S)
                continue
            try:
                while len(self._open()) >= self.limit:
                    self._shed()
                    await asyncio.sleep(ROOM_INTERVAL_S)
            except asyncio.CancelledError:
                accepted.close()
                raise
            self._accepted.append(connection := Connection(accepted, self))
            self._start(self._run(connection))

    async def _run(self, connection: Connection) -> None:
        CONNECTION.set(connection)
        with suppress(OSError):  # The client left, or its TLS handshake failed.
            await self._serve(connection)

    def _shed(self) -> None:
        """Cut the connection that has been idle longest or, if none is idle, the one that lags most."""
        if lagging := [each for each in self._open() if each.lag_s >= MIN_SHED_LAG_S and not each.is_cut]:
            max(lagging, key=lambda each: (each.is_idle, each.lag_s)).cut()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL_S)
            for connection in self._open():
                if connection.lag_s >= connection.timeout_s:
                    connection.cut()
