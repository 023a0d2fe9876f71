"""Reading an HTTP request's body and sending its answer, under the connection's deadlines."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from numpy.typing import NDArray

from usct_edge.runtime.readers.buffers import frame_buffer
from usct_edge.runtime.service import connections
from usct_edge.runtime.service.connections import CONNECTION

FIRST_BUFFER_BYTES = 1 << 19  # A client must send this much before the size that it declares is allocated.


class TooLarge(Exception):
    """A request's body has `size` bytes or more, which is over the limit."""

    def __init__(self, size: int) -> None:
        self.size = size


class CutShort(Exception):
    """A request's body did not arrive in full. The message says why."""


class Answer(web.StreamResponse):
    """A response made of buffers. `paced` sends it after its handler has returned, so a slow reader keeps no place."""

    def __init__(
        self,
        parts: Iterable[bytes | memoryview],
        content_type: str = "application/octet-stream",
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status=status, headers={"Content-Type": content_type, **(headers or {})})
        self.parts = [memoryview(part) for part in parts]
        self.content_length = sum(map(len, self.parts))


def as_json(content: object, status: int = 200) -> Answer:
    """Return a JSON response."""
    return Answer([msgspec.json.encode(content)], "application/json", status)


def refusal(status: int, message: str) -> Answer:
    """Return a JSON error response of the form {"error": message}."""
    return as_json({"error": message}, status)


@web.middleware
async def paced(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Stop the client's deadline while the handler works, and send the handler's answer under a new deadline."""
    connection = CONNECTION.get()
    connection.await_service()
    try:
        answer = await handler(request)
        assert isinstance(answer, Answer)
        parts = [] if request.method == "HEAD" else answer.parts
        answer.parts = []  # aiohttp keeps a connection's last response until its next request.
        connection.await_transfer()
        with suppress(OSError):  # The client has left.
            await answer.prepare(request)
            await connection.send(parts, answer.write)
            await answer.write_eof()
        return answer
    finally:
        connection.await_request(connections.KEEP_ALIVE_S)


async def read_body(request: web.Request, max_bytes: int) -> NDArray[np.uint8]:
    """Return a request's body. Raises TooLarge, before reading if the size is declared, or CutShort."""
    # Untouched pages use no memory, so a body of unknown length gets a buffer of the maximum size.
    if (size := request.content_length or max_bytes) > max_bytes:
        raise TooLarge(size)
    content = np.empty(min(size, FIRST_BUFFER_BYTES), np.uint8)
    filled = 0
    connection = CONNECTION.get()
    connection.await_transfer()
    try:
        while not request.content.at_eof():
            chunk, _ = await request.content.readchunk()
            if (end := filled + len(chunk)) > size:
                raise TooLarge(end)
            if end > len(content):
                first = content[:filled]
                content = frame_buffer(size)
                content[:filled] = first
            content.data[filled:end] = chunk
            filled = end
            connection.transferred(len(chunk))
            connection.hold(filled)
    # aiohttp raises RuntimeError if the connection was lost before the handler began.
    except (OSError, RuntimeError, HttpProcessingError, web.RequestPayloadError) as error:
        cause = "was too slow, and was disconnected" if connection.is_cut else "left"
        raise CutShort(f"The client {cause} after {filled:,} bytes.") from error
    finally:
        connection.await_service()
    return content[:filled]
