"""An H.264 movie of result pictures, in which each picture appears at its frame's time."""

import io
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from typing import IO, Any

import av
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.writers.clip import Clip, Record
from usct_edge.runtime.writers.picture import drawn

UNKNOWN_RATE_HZ = 20
TICK_S = Fraction(1, 90_000)


class Movie(Clip):
    """An MP4 file. Each record is one H.264 packet. Frames that have no time are played at UNKNOWN_RATE_HZ."""

    def __init__(self) -> None:
        self._encoder: Any = None
        self._start_s = 0.0
        self._tick = -1

    def picture(self, served: Served) -> NDArray[np.uint8]:
        """Return the frame's picture as (height, width, 3) RGB."""
        return np.asarray(drawn(served.image).convert("RGB"))

    def record(self, served: Served) -> Record:
        picture = self.picture(served)
        height, width = (side - side % 2 for side in picture.shape[:2])
        if self._encoder is None:
            self._encoder = _encoder(height, width)
            self._start_s = _time_s(served)
        self._tick = max(self._tick + 1, round((_time_s(served) - self._start_s) / TICK_S))
        frame = av.VideoFrame.from_ndarray(picture[:height, :width], "rgb24")
        frame.pts = self._tick
        frame.time_base = TICK_S
        (packet,) = self._encoder.encode(frame)
        return {"tick": self._tick, "packet": bytes(packet), "is_keyframe": packet.is_keyframe}

    @staticmethod
    def assemble(stream: IO[bytes], records: Iterator[Record]) -> None:
        first = next(records)
        with av.open(io.BytesIO(first["packet"]), "r", "h264") as sample, av.open(stream, "w", "mp4") as movie:
            video = movie.add_stream_from_template(sample.streams.video[0])
            video.time_base = TICK_S
            for record in chain([first], records):
                packet = av.Packet(record["packet"])
                packet.stream = video
                packet.time_base = TICK_S
                packet.pts = packet.dts = record["tick"]
                packet.duration = round(1 / (UNKNOWN_RATE_HZ * TICK_S))  # The next packet's time overrides this.
                packet.is_keyframe = record["is_keyframe"]
                movie.mux(packet)


class Comparison(Movie):
    """A movie that shows the input image and the result side by side."""

    def picture(self, served: Served) -> NDArray[np.uint8]:
        """Return the frame's pictures side by side, as (height, width, 3) RGB."""
        return np.hstack([np.asarray(drawn(image).convert("RGB")) for image in served.images])


def _encoder(height: int, width: int) -> Any:
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = height, width
    encoder.pix_fmt = "yuv420p"  # Every player supports this pixel format.
    encoder.time_base = TICK_S
    encoder.framerate = Fraction(UNKNOWN_RATE_HZ)
    encoder.options = {"crf": "16", "preset": "ultrafast", "tune": "zerolatency"}  # It then holds no frame back.
    return encoder


def _time_s(served: Served) -> float:
    return served.ticket.number / UNKNOWN_RATE_HZ if served.frame.time_s is None else served.frame.time_s
