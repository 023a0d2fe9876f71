"""Pictures as an H.264 movie, each at the time of its frame."""

from fractions import Fraction
from typing import IO

import av
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.writers.picture import drawn

UNKNOWN_RATE_HZ = 20
TICK_S = Fraction(1, 90_000)
MOST_FRAMES = 10_000  # A live run's movie is cut into parts, as one that is never finished cannot be played.


class Movie:
    def __init__(self, stream: IO[bytes], first: Served) -> None:
        self.container, self.start_s, self.count, self.tick = av.open(stream, "w", "mp4"), _time_s(first), 0, -1
        self.video = self.container.add_stream("libx264", UNKNOWN_RATE_HZ, {"crf": "16", "preset": "ultrafast"})
        self.video.width, self.video.height = (side - side % 2 for side in self.picture(first).shape[1::-1])
        self.video.pix_fmt, self.video.codec_context.time_base = "yuv420p", TICK_S  # which every player takes

    def picture(self, served: Served) -> NDArray[np.uint8]:
        return np.asarray(drawn(served.image).convert("RGB"))

    def add(self, served: Served) -> bool:
        frame = av.VideoFrame.from_ndarray(self.picture(served)[: self.video.height, : self.video.width], "rgb24")
        self.tick, self.count = max(self.tick + 1, round((_time_s(served) - self.start_s) / TICK_S)), self.count + 1
        frame.pts, frame.time_base = self.tick, TICK_S
        self.container.mux(self.video.encode(frame))
        return self.count < MOST_FRAMES

    def finish(self) -> None:
        with self.container:
            self.container.mux(self.video.encode())


class Comparison(Movie):
    def picture(self, served: Served) -> NDArray[np.uint8]:
        return np.hstack([np.asarray(drawn(image).convert("RGB")) for image in served.images])


def _time_s(served: Served) -> float:
    return served.ticket.number / UNKNOWN_RATE_HZ if served.frame.time_s is None else served.frame.time_s
