"""OpenIGTLink, as 3D Slicer takes it: each client is sent the latest image, whenever it has read the one before."""

import asyncio
from contextlib import suppress

import numpy as np
import pyigtl

from usct_edge.runtime.core.image import Image
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.service.monitor import Monitor

MOST_CLIENTS = 4


def message(served: Served) -> bytes:
    """Return a message for the result's image, and one more for its uncertainty if it has one."""
    return b"".join(_packed(served, shown) for shown in (served.image, served.image.uncertainty) if shown is not None)


def _packed(served: Served, shown: Image) -> bytes:
    plane = shown.plane()
    # The protocol cannot leave a spacing unknown, so the name says when a millimetre is only a pixel.
    name = shown.scale.name + ("" if plane.spacing_mm else " (no scale)")
    arrived = served.frame.arrived_utc.timestamp()
    # In RAS, as Slicer takes any matrix to be, whatever the message says.
    image = pyigtl.ImageMessage(np.ascontiguousarray(plane.values)[None], plane.affine(), "ras", arrived, name)
    image.header_version = 2
    image.metadata = {"frame": str(served.ticket.number), "weights": served.weights, "unit": shown.scale.unit}
    return image.pack()


class Sender:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.clients = monitor, 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.clients += 1
        sending = asyncio.create_task(self._send(writer))
        try:
            with suppress(OSError, asyncio.CancelledError):
                # Nothing that a client says is used, but one that speaks HTTP is a web page, and is sent away.
                while self.clients <= MOST_CLIENTS and (said := await reader.read(1 << 16)) and b" HTTP/" not in said:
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
