"""The frame rate through each interface, as a share of the bare engine's.

They take turns, so that all meet the same machine.

python -m benchmarks.runtime.streaming [--frames 100] [--rounds 3] [--models mux a2a]
"""

import argparse
import io
import shutil
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from tests.support.service import COMMAND, Service, eventually, full_frames
from usct_edge.runtime import load

WARM_UP = 10


def rate(call, pool, count, threads=1):
    with ThreadPoolExecutor(threads) as workers:
        list(workers.map(lambda frame: call(frame) and None, islice(cycle(pool), WARM_UP)))
        began = time.perf_counter()
        list(workers.map(lambda frame: call(frame) and None, islice(cycle(pool), count)))
        return count / (time.perf_counter() - began)


def command_rate(model, folder, formats, piped=False):
    """From the log's line that ends the warm-up to its last one, so without the start-up."""
    cine, log = folder / "cine.npy", folder / "results/frames.jsonl"
    run = (
        *COMMAND,
        "run",
        "--engine",
        model,
        "--output",
        log.parent,
        "--format",
        formats,
        "--input",
        "-" if piped else cine,
    )
    feeder = subprocess.Popen(["cat", cine] if piped else ["true"], stdout=subprocess.PIPE)
    with feeder, subprocess.Popen(run, stdin=feeder.stdout, stdout=subprocess.DEVNULL) as process:
        first = eventually(lambda: log.exists() and (lines := log.read_text().count("\n")) >= WARM_UP and lines)
        began = time.time()
    assert process.returncode == 0
    measured = (log.read_text().count("\n") - first) / (log.stat().st_mtime - began)
    shutil.rmtree(log.parent)
    return measured


def manuals_client(url):
    def call(frame):
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), np.lib.format.header_data_from_array_1_0(frame))
        body = [header.getvalue(), frame.data]
        request = urllib.request.Request(f"{url}/frames", body, {"Content-Length": len(body[0]) + frame.nbytes})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            np.load(io.BytesIO(answer.read()))

    return call


def measure(model, folder, count, rounds):
    pool = full_frames(model, 10)
    cine = np.lib.format.open_memmap(folder / "cine.npy", "w+", pool[0].dtype, (count + WARM_UP, *pool[0].shape))
    for frame, values in zip(cine, cycle(pool)):
        frame[...] = values
    cine.flush()
    with load(model, "cpu") as engine, Service(folder, model) as service:
        ways = {
            "file to npy": lambda: command_rate(model, folder, "npy"),
            "file to npy and png": lambda: command_rate(model, folder, "npy,png"),
            "file to png": lambda: command_rate(model, folder, "png"),
            "standard input to npy": lambda: command_rate(model, folder, "npy", piped=True),
            "HTTP, Client": lambda: rate(service.client, pool, count),
            "HTTP, Client in two threads": lambda: rate(service.client, pool, count, 2),
            "HTTP, urllib": lambda: rate(manuals_client(service.url), pool, count),
        }
        bare, rates, shares = [rate(engine, pool, count)], {name: [] for name in ways}, {name: [] for name in ways}
        for name in list(ways) * rounds:
            rates[name].append(ways[name]())
            bare.append(rate(engine, pool, count))
            shares[name].append(rates[name][-1] / np.mean(bare[-2:]))
    print(f"{model}, {pool[0].dtype} {pool[0].shape}: the bare engine gives {np.median(bare):.1f} frames/s")
    for name in ways:
        print(f"  {name:30}{np.median(rates[name]):6.1f} frames/s {np.median(shares[name]):5.0%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=["mux", "a2a"])
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as temporary:
            measure(name, Path(temporary), arguments.frames, arguments.rounds)
