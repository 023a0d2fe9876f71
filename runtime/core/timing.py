"""Engine timing on frames that are not in the CPU cache, because frames from a scanner never are."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

POOL_BYTES = 200_000_000  # several times the largest cache that one core can reach
MAX_POOL_FRAMES = 2000
WARM_UP = 5  # calls that are not counted


@dataclass(frozen=True)
class Timing:
    """The median latency, 99th-percentile latency and throughput of a series of calls."""

    p50_ms: float
    p99_ms: float
    frames_per_s: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        """Summarise the durations of the calls."""
        p50, p99 = np.percentile(seconds, (50, 99)) * 1e3
        return cls(round(float(p50), 2), round(float(p99), 2), round(len(seconds) / sum(seconds), 1))


def cold_pool(frame: Callable[[int], NDArray[Any]]) -> list[NDArray[Any]]:
    """Return copies of frames 0, 1, 2, ..., enough that each has left the CPU cache before it is used again."""
    return [frame(n).copy() for n in range(min(MAX_POOL_FRAMES, 1 + POOL_BYTES // frame(0).nbytes))]


def seconds_each(call: Callable[[NDArray[Any]], object], pool: Sequence[NDArray[Any]], count: int) -> list[float]:
    """Return the durations in seconds of `count` calls on frames from `pool`, after a warm-up."""
    seconds = []
    for frame in islice(cycle(pool), WARM_UP + count):
        began = time.perf_counter()
        call(frame)
        seconds.append(time.perf_counter() - began)
    return seconds[WARM_UP:]


def peak_memory_bytes() -> int:
    """Return the peak resident memory of this process."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # On Linux, getrusage would include the peak of the parent process.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
