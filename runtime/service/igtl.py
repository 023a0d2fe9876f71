"""OpenIGTLink output for 3D Slicer. Each client is sent the latest image once it has read the previous one."""

import asyncio
from contextlib import suppress

import numpy as np
import pyigtl

from usct_edge.runtime.core.image import Image
from usct_edge.runtime.engines.outcome import Served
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


class Sender:
    """The OpenIGTLink connection handler, for at most MAX_CLIENTS clients."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.clients = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Send images to one client until it disconnects."""
        self.clients += 1
        sending = asyncio.create_task(self._send(writer))
        try:
            with suppress(OSError, asyncio.CancelledError):
                # Client data is ignored, but a client that sends HTTP is a web page, and is disconnected.
                while self.clients <= MAX_CLIENTS and (data := await reader.read(1 << 16)) and b" HTTP/" not in data:
                    pass
        finally:
            self.clients -= 1
            sending.cancel()
            writer.close()

    async def _send(self, writer: asyncio.StreamWriter) -> None:
        number = None
        with suppress(OSError):
            while True:
                number = (served := await self.monitor.other_than(number)).ticket.number
                writer.write(await asyncio.to_thread(message, served))
                await writer.drain()
