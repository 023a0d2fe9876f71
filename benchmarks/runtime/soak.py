"""Memory and bookkeeping over many frames, with bad frames, overload, swaps, changes of probe and a console watching.

python -m benchmarks.runtime.soak [--frames 20000] [--models mux a2a] [--senders 4]
python -m benchmarks.runtime.soak --stalled [--frames 200000]
"""

import argparse
import json
import socket
import tempfile
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import psutil

from tests.support.iq_scenes import scene
from tests.support.service import Service, full_frames, made_update
from usct_edge.runtime import FrameError, UsctError
from usct_edge.runtime.core.errors import CheckError

WARM_UP = 0.1  # of the frames
TRICKLE_S = 7
# What each kind of bad client sends when it connects, and how many there are. Together they exceed the service's limit.
BAD_CLIENTS = {
    b"": 270,
    b"GET /status HTTP/1.1\r\nHost: localhost\r\nSlow: ": 8,
    b"POST /frames HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200000000\r\n\r\n": 16,
    b"POST /updates HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n": 2,
    b"GET /recent HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000: 4,  # These never read their answers.
}


def soak(model, folder, count, senders):
    if model == "mux":
        frames = [(frame / 2).astype(np.int16) for frame in full_frames("mux", 4)]
    else:
        frames = [scene(8, 5, (256, 256), seed)[0] for seed in range(4)]
    direct, resident, swaps = urllib.request.build_opener(urllib.request.ProxyHandler({})), [], 0

    def send(number):
        try:
            service.client(frames[number % 4] * (number % 97 > 0), f"probe {number // 300 % 6}")
        except FrameError as error:
            return "dropped" if "newer frame" in str(error) else "rejected"
        return "ok"

    with Service(folder, model) as service, ThreadPoolExecutor(senders) as pool:
        process, sending = psutil.Process(service.process.pid), [pool.submit(send, n) for n in range(count)]
        while not sending[-1].done():
            with direct.open(f"{service.url}/view") as answer:
                status = json.load(answer)
            resident.append((status["frames"]["in"] / count, process.memory_info().rss / 1e6))
            if model == "a2a" and len(resident) % 10 == 0 and status["weights"]["probe"]:
                with suppress(CheckError):  # The probe may have changed meanwhile.
                    service.client.offer(
                        made_update(swaps % 7, status["weights"]["probe"], status["weights"]["active"])
                    )
                    swaps += 1
            time.sleep(0.1)
        answered = Counter(each.result() for each in sending)
        service.stop()
    logged, (done, megabytes) = Counter(line["status"] for line in service.log()), np.transpose(resident)
    tenths = [np.median(megabytes[(done >= start) & (done <= start + 0.1)]) for start in np.arange(WARM_UP, 0.95, 0.1)]
    assert answered == logged and [line["frame"] for line in service.log()] == list(range(count))
    print(f"{model}, {frames[0].dtype} {frames[0].shape}: {count} frames in, logged as {dict(logged)}; {swaps} swaps")
    print(f"  median MB in each tenth after the first: {np.round(tenths).tolist()}, {tenths[-1] / tenths[0] - 1:+.1%}")


class BadClients:
    """Idle and stalled connections to our own service. Every TRICKLE_S, the stalled send a byte and the cut return."""

    def __init__(self, port):
        self.port, self.opened, self.last_round = port, 0, -np.inf
        self.clients = [
            (opening, self.connect(opening)) for opening, count in BAD_CLIENTS.items() for _ in range(count)
        ]

    def connect(self, opening):
        client = socket.create_connection(("127.0.0.1", self.port))
        client.sendall(opening)
        client.setblocking(False)
        self.opened += 1
        return client

    def tend(self):
        if time.monotonic() - self.last_round < TRICKLE_S:
            return
        self.last_round = time.monotonic()
        for number, (opening, client) in enumerate(self.clients):
            try:
                with suppress(BlockingIOError):
                    if opening:
                        client.send(b"x")
                    if not client.recv(1, socket.MSG_PEEK):
                        raise ConnectionResetError
            except ConnectionError:
                client.close()
                self.clients[number] = opening, self.connect(opening)

    def close(self):
        for _, client in self.clients:
            client.close()


def soak_with_stalled_clients(folder, count):
    """Three good clients send small frames, which is few enough that none may be dropped or refused."""
    frame, samples, senders = scene(shape=(48, 56))[0], [], 3

    def send(first):
        refusals, slowest_s = Counter(), 0
        for _ in range(first, count, senders):
            start = time.monotonic()
            try:
                service.client(frame, "probe")
            except UsctError as error:
                refusals[str(error)] += 1
            slowest_s = max(slowest_s, time.monotonic() - start)
            sent[first] += 1
        return refusals, slowest_s

    def size_bytes(path):
        with suppress(FileNotFoundError):  # A log may be rotated meanwhile.
            return path.stat().st_size
        return 0

    with Service(folder, "a2a") as service, ThreadPoolExecutor(senders) as pool:
        process, sent = psutil.Process(service.process.pid), [0] * senders
        service.client(frame, "probe")
        with closing(BadClients(service.port)) as bad:
            sending = [pool.submit(send, first) for first in range(senders)]
            while not samples or not all(each.done() for each in sending):
                bad.tend()
                time.sleep(0.1)
                folder_bytes = sum(map(size_bytes, service.output.iterdir()))
                samples.append((sum(sent) / count, process.memory_info().rss / 1e6, folder_bytes / 1e6))
        refusals, slowest_s = zip(*(each.result() for each in sending), strict=True)
        service.stop()
    refused, (done, memory_mb, folder_mb) = sum(refusals, Counter()), np.transpose(samples)
    tenths = np.linspace(0.1, 1, 10)
    print(f"{count} small frames, beside {len(bad.clients)} stalled and idle clients that connected {bad.opened} times")
    print(f"  good clients refused: {refused.total()} {dict(refused)}; slowest answer: {max(slowest_s):.2f} s")
    print(f"  MB of memory after each tenth: {np.interp(tenths, done, memory_mb).round().tolist()}")
    print(f"  MB in the output folder: {np.interp(tenths, done, folder_mb).round(1).tolist()}")
    print(f"  standard error, {service.errors.stat().st_size} bytes: {service.errors.read_text()[:1000]!r}")
    assert not refused


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=20_000)
    parser.add_argument("--models", nargs="+", default=["mux", "a2a"])
    parser.add_argument("--senders", type=int, default=4, help="threads; more than three cause drops")
    parser.add_argument("--stalled", action="store_true", help="send small IQ frames beside stalled and idle clients")
    arguments = parser.parse_args()
    for name in ["a2a"] if arguments.stalled else arguments.models:
        with tempfile.TemporaryDirectory() as temporary:
            if arguments.stalled:
                soak_with_stalled_clients(temporary, arguments.frames)
            else:
                soak(name, temporary, arguments.frames, arguments.senders)
