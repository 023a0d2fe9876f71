"""The HTTP and OpenIGTLink servers of a run, on an event loop in its own thread."""

import asyncio
import logging
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from usct_edge.runtime.service.access import Access
from usct_edge.runtime.service.connections import Connection, Connections, connection_limit
from usct_edge.runtime.service.monitor import Monitor
from usct_edge.runtime.service.routes import application
from usct_edge.runtime.stream.labels import Labels

STOPPING_S = 30.0  # how long shutdown waits for requests in flight
WORKER_THREADS = 32  # enough that frames waiting for the engine leave some threads for the console


@contextmanager
def serving(monitor: Monitor, labels: Labels, access: Access | None, igtl: socket.socket | None) -> Iterator[None]:
    """Serve HTTP on `access` and OpenIGTLink on `igtl`, where given. On exit, finish the requests in flight."""
    started, stop = Future[None](), Future[None]()

    async def serve() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(WORKER_THREADS))
        async with AsyncExitStack() as running:
            try:
                if igtl is not None:
                    await running.enter_async_context(_igtl(monitor, igtl))
                if access is not None:
                    await running.enter_async_context(_http(monitor, labels, access))
            except Exception as error:
                return started.set_exception(error)
            started.set_result(None)
            return await asyncio.wrap_future(stop)

    (thread := threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)).start()
    started.result()
    try:
        yield
    finally:
        stop.set_result(None)
        thread.join()


@asynccontextmanager
async def _http(monitor: Monitor, labels: Labels, access: Access) -> AsyncIterator[None]:
    app = application(monitor, labels, access.token)
    in_flight = set[asyncio.Future[None]]()

    @web.middleware
    async def counted(request: web.Request, handler: Handler) -> web.StreamResponse:
        in_flight.add(done := asyncio.get_running_loop().create_future())
        try:
            return await handler(request)
        finally:
            in_flight.remove(done)
            done.set_result(None)

    app.middlewares.insert(0, counted)
    log = logging.getLogger(f"{__name__}.aiohttp")
    log.addFilter(_is_own_fault)
    runner = web.AppRunner(
        app, logger=log, access_log=None, shutdown_timeout=1, auto_decompress=False, read_bufsize=1 << 20
    )
    await runner.setup()

    async def connect(connection: Connection) -> None:
        assert runner.server is not None
        await asyncio.get_running_loop().connect_accepted_socket(runner.server, connection.socket, ssl=access.tls)

    try:
        async with Connections(connection_limit(), connect).accepting(access.socket):
            yield
    finally:
        if in_flight:  # aiohttp's own shutdown stops reading, and would cut off a frame that is still arriving.
            await asyncio.wait(in_flight, timeout=STOPPING_S)
        await runner.cleanup()


def _is_own_fault(record: logging.LogRecord) -> bool:
    """Return whether aiohttp's log record is about something other than a malformed request.

    The client is told of a malformed request. Its traceback would quote the request, which may name a patient.
    """
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


@asynccontextmanager
async def _igtl(monitor: Monitor, listener: socket.socket) -> AsyncIterator[None]:
    from usct_edge.runtime.service import igtl

    async with Connections(igtl.MAX_CLIENTS, partial(igtl.serve, monitor)).accepting(listener):
        yield
