"""An H.264 movie of result pictures, in which each picture appears at its frame's time."""

from fractions import Fraction
from typing import IO

import av
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.writers.picture import drawn

UNKNOWN_RATE_HZ = 20
TICK_S = Fraction(1, 90_000)
MAX_FRAMES = 10_000  # A live run's movie is split into parts, because an unfinished file cannot be played.


class Movie:
    """A `Clip` that writes an MP4 file. Frames that have no time are played at UNKNOWN_RATE_HZ."""

    def __init__(self, stream: IO[bytes], first: Served) -> None:
        self.container = av.open(stream, "w", "mp4")
        self.start_s = _time_s(first)
        self.count = 0
        self.tick = -1
        self.video = self.container.add_stream("libx264", UNKNOWN_RATE_HZ, {"crf": "16", "preset": "ultrafast"})
        self.video.width, self.video.height = (side - side % 2 for side in self.picture(first).shape[1::-1])
        self.video.pix_fmt = "yuv420p"  # Every player supports this pixel format.
        self.video.codec_context.time_base = TICK_S

    def picture(self, served: Served) -> NDArray[np.uint8]:
        """Return the frame's picture as (height, width, 3) RGB."""
        return np.asarray(drawn(served.image).convert("RGB"))

    def add(self, served: Served) -> bool:
        """Encode a frame, and return whether there is room for another."""
        frame = av.VideoFrame.from_ndarray(self.picture(served)[: self.video.height, : self.video.width], "rgb24")
        self.tick = max(self.tick + 1, round((_time_s(served) - self.start_s) / TICK_S))
        self.count += 1
        frame.pts = self.tick
        frame.time_base = TICK_S
        self.container.mux(self.video.encode(frame))
        return self.count < MAX_FRAMES

    def finish(self) -> None:
        """Flush the encoder, and close the container."""
        with self.container:
            self.container.mux(self.video.encode())


class Comparison(Movie):
    """A movie that shows the input image and the result side by side."""

    def picture(self, served: Served) -> NDArray[np.uint8]:
        """Return the frame's pictures side by side, as (height, width, 3) RGB."""
        return np.hstack([np.asarray(drawn(image).convert("RGB")) for image in served.images])


def _time_s(served: Served) -> float:
    return served.ticket.number / UNKNOWN_RATE_HZ if served.frame.time_s is None else served.frame.time_s
