"""Work that is shared among the cores that this process may use."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

MAX_THREADS = 8  # A frame's operators are too small to gain from more.


def threads() -> int:
    """Return the number of threads to use. Libraries would count all host cores, even those this process cannot use."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MAX_THREADS)


def in_parallel(work: Callable[[int, int], None]) -> None:
    """Call `work(part, parts)` once for each thread, and wait for all. The calling thread does the first part."""
    parts = threads()
    futures = [_pool(os.getpid()).submit(work, part, parts) for part in range(1, parts)]
    work(0, parts)
    for future in futures:
        future.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return one pool for each process ID, because threads do not survive a fork."""
    return ThreadPoolExecutor(MAX_THREADS)
