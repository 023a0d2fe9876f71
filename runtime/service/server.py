"""The HTTP and OpenIGTLink servers of a run, on an event loop in its own thread."""

import asyncio
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from usct_edge.runtime.service.access import Access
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
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, auto_decompress=False, read_bufsize=1 << 20)
    await runner.setup()
    await (site := web.SockSite(runner, access.socket, ssl_context=access.tls)).start()
    try:
        yield
    finally:
        await site.stop()
        if in_flight:  # aiohttp's own shutdown stops reading, and would cut off a frame that is still arriving.
            await asyncio.wait(in_flight, timeout=STOPPING_S)
        await runner.cleanup()


@asynccontextmanager
async def _igtl(monitor: Monitor, listener: socket.socket) -> AsyncIterator[None]:
    from usct_edge.runtime.service.igtl import Sender

    server = await asyncio.start_server(Sender(monitor).serve, sock=listener)
    try:
        yield
    finally:
        server.close()
