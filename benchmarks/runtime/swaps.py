"""Latency while weights are swapped under load, and how soon a new probe is adapted. Frames are 8 x 512 x 512.

python -m benchmarks.runtime.swaps [--swaps 100] [--every 0.5]
"""

import argparse
import json
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np

from tests.support.service import COMMAND, Service, eventually, full_frames, made_update

BLOCKS = 5  # with swaps and without, by turns


@contextmanager
def under_load(service, frames, probe):
    """A client sends frame after frame. Yields a list of their latencies as it sees them, and the engine's own."""
    done, latencies_ms = threading.Event(), []

    def send():
        for frame in cycle(frames):
            if done.is_set():
                return
            began = time.perf_counter()
            line = service.client(frame, probe)[1]  # raises if the frame is lost
            latencies_ms.append((1e3 * (time.perf_counter() - began), line["latency_ms"]))

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield latencies_ms
        finally:
            done.set()
        sending.result()


def swapping(folder, frames, count, every_s):
    with Service(folder, "a2a") as service:
        parent, updates = [service.client(frame, "P")[1]["weights"] for frame in frames][-1], []
        for number in range(count):  # made beforehand, so that the trainer is idle
            updates.append(made_update(number % 10, "P", parent))
            parent = json.loads(updates[-1])["sha256"]
        measured = {"no swaps": [], "swaps": []}
        for block in np.array_split(np.arange(count), BLOCKS):
            for name, latencies_ms in measured.items():
                with under_load(service, frames, "P") as seen:
                    for number in block:
                        time.sleep(every_s)
                        if name == "swaps":
                            service.client.offer(updates[number])
                latencies_ms += seen
        assert service.stop() == 0
    lines = service.log()
    lost = sum(line["status"] != "ok" for line in lines)
    named = len({line["weights"] for line in lines})
    print(f"{count} swaps; {named} sets of weights served {len(lines)} frames, and {lost} were lost")
    for column, where in enumerate(("at the client", "in the engine")):
        (p50, p99), (q50, q99) = (np.percentile(np.array(each)[:, column], (50, 99)) for each in measured.values())
        print(f"  {where}: p50 {p50:.1f} to {q50:.1f} ms, p99 {p99:.1f} to {q99:.1f} ms: {q99 / p99:.2f} times")


def adapting(folder, frames):
    with Service(folder, "a2a", output="adapted") as service:
        adapt = *COMMAND, "adapt", "--url", service.url
        trainer = subprocess.Popen(adapt, stdout=subprocess.DEVNULL)
        try:
            for number in range(4):
                began = time.perf_counter()
                with under_load(service, frames, f"probe {number}") as seen:
                    eventually(
                        lambda: seen and not (time.sleep(0.1) or service.client.status()["weights"]["built_in"]), 90
                    )
                    seconds = time.perf_counter() - began
                start = " (with the trainer's start-up)" * (number == 0)
                print(f"A new probe was adapted after {seconds:.1f} s{start}, at {len(seen) / seconds:.1f} frames/s")
        finally:
            trainer.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swaps", type=int, default=100)
    parser.add_argument("--every", type=float, default=0.5, help="seconds between swaps")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        swapping(Path(temporary), pool := full_frames("a2a", 8), arguments.swaps, arguments.every)
        adapting(Path(temporary), pool)
