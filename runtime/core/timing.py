"""Timing an engine on frames that are not in the processor's cache, as a scanner's never are."""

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
MOST_POOLED = 2000
WARM_UP = 5


@dataclass(frozen=True)
class Timing:
    p50_ms: float
    p99_ms: float
    frames_per_s: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        p50, p99 = np.percentile(seconds, (50, 99)) * 1e3
        return cls(round(float(p50), 2), round(float(p99), 2), round(len(seconds) / sum(seconds), 1))


def cold_pool(frame: Callable[[int], NDArray[Any]]) -> list[NDArray[Any]]:
    """Copies of frames 0, 1, 2... in memory, enough that each has left the cache before its next turn."""
    return [np.array(frame(n)) for n in range(min(MOST_POOLED, 1 + POOL_BYTES // frame(0).nbytes))]


def seconds_each(call: Callable[[NDArray[Any]], object], pool: Sequence[NDArray[Any]], count: int) -> list[float]:
    seconds = []
    for frame in islice(cycle(pool), WARM_UP + count):
        began = time.perf_counter()
        call(frame)
        seconds.append(time.perf_counter() - began)
    return seconds[WARM_UP:]


def peak_memory_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # where getrusage would count the peak of the process that started this one
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
