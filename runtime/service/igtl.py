"""OpenIGTLink output for 3D Slicer. Each client is sent the latest image once it has read the previous one."""

import asyncio
import socket
from contextlib import suppress

import numpy as np
import pyigtl

from usct_edge.runtime.core.image import Image
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.service.connections import SLICE_BYTES, Connection
from usct_edge.runtime.service.monitor import Monitor

MAX_CLIENTS = 4


def message(served: Served) -> bytes:
    """Return a message for the result's image, and one more for its uncertainty if it has one."""
    return b"".join(_packed(served, shown) for shown in (served.image, served.image.uncertainty) if shown is not None)


def _packed(served: Served, shown: Image) -> bytes:
    plane = shown.plane()
    # The protocol cannot mark a spacing as unknown, so the name says when the unit is pixels instead of mm.
    name = shown.scale.name + ("" if plane.spacing_mm else " (no scale)")
    arrived = served.frame.arrived_utc.timestamp()
    # The matrix is in RAS, because Slicer assumes RAS whatever the message says.
    image = pyigtl.ImageMessage(np.ascontiguousarray(plane.values)[None], plane.affine(), "ras", arrived, name)
    image.header_version = 2
    image.metadata = {"frame": str(served.ticket.number), "weights": served.weights, "unit": shown.scale.unit}
    return image.pack()


async def serve(monitor: Monitor, connection: Connection) -> None:
    """Send images to one client until it disconnects, or is cut for not reading them."""
    reader, writer = await asyncio.open_connection(sock=connection.socket)
    sending = asyncio.create_task(_send(monitor, connection, writer))
    try:
        connection.await_service()
        # A large buffer would hide a client that has stopped reading.
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SLICE_BYTES)
        # Client data is ignored, but a client that sends HTTP is a web page, and is disconnected.
        while (data := await reader.read(1 << 16)) and b" HTTP/" not in data:
            pass
    finally:
        sending.cancel()
        writer.transport.abort()


async def _send(monitor: Monitor, connection: Connection, writer: asyncio.StreamWriter) -> None:
    async def write(piece: memoryview) -> None:
        writer.write(piece)
        await writer.drain()

    number = None
    with suppress(OSError):
        while True:
            number = (served := await monitor.other_than(number)).ticket.number
            await connection.send([memoryview(await asyncio.to_thread(message, served))], write)
            connection.await_service()
