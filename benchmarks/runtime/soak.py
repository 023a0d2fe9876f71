"""Memory and bookkeeping over many frames, with bad frames, overload, swaps, changes of probe and a console watching.

python -m benchmarks.runtime.soak [--frames 20000] [--models mux a2a] [--senders 4]
"""

import argparse
import json
import tempfile
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil

from tests.support.iq_scenes import scene
from tests.support.service import Service, full_frames, made_update
from usct_edge.runtime import FrameError
from usct_edge.runtime.core.errors import CheckError

WARM_UP = 0.1  # of the frames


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=20_000)
    parser.add_argument("--models", nargs="+", default=["mux", "a2a"])
    parser.add_argument("--senders", type=int, default=4, help="threads; more than three cause drops")
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as temporary:
            soak(name, temporary, arguments.frames, arguments.senders)
