"""SIGKILL at random moments, of the service and of the trainer, while frames and good and bad updates flow.

python -m benchmarks.runtime.kills [--service 50] [--trainer 50]
"""

import argparse
import json
import shutil
import sqlite3
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.iq_scenes import error_db, scene
from tests.support.service import COMMAND, Service, made_update, spoiled_updates, variant
from usct_edge.runtime import load
from usct_edge.runtime.core.errors import CheckError
from usct_edge.runtime.probes.update import unsealed
from usct_edge.runtime.probes.update_checks import engine_with
from usct_edge.runtime.service.client import Unreachable

FRAME, CLEAN = scene(shape=(160, 160))


def check_store(folder, engine):
    with closing(sqlite3.connect(folder / "store/probes.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        for weights, content in database.execute("SELECT weights, content FROM updates"):
            name, update = unsealed(content)
            assert name == weights
            engine_with(update, engine).close()


def check_results(service, known, seen):
    """Whatever has a result's name is whole, and whatever the log names is what its weights give."""
    for path in service.output.iterdir():
        seen["hidden scraps" if path.name.startswith(".") else "files"] += 1
        {".npy": np.load, ".png": lambda path: Image.open(path).load()}.get(path.suffix, id)(path)
    for number, line in enumerate(service.log()):
        assert (line["frame"], line["status"]) == (number, "ok")
        np.testing.assert_allclose(np.load(service.output / line["files"]["npy"]), known[line["weights"]], atol=1e-4)
    shutil.rmtree(service.output)


def kill_services(folder, kills, engine, rng):
    known, seen = {engine.backend.digest: engine(FRAME).iq}, Counter()
    allowed = set(known)  # the weights that were acknowledged last, and any that were on their way

    def send_frames(service):
        with suppress(Unreachable):
            while True:
                service.client(FRAME)

    def send_updates(service):
        with suppress(Unreachable):
            while True:
                number, active = int(rng.integers(10)), service.active()
                spoiled = list(spoiled_updates("P", active).values())
                content, words = spoiled[seen["bad updates refused"] % len(spoiled)]
                try:
                    service.client.offer(content)
                    raise AssertionError(f"an update that should fail with {words!r} was taken")
                except CheckError:
                    seen["bad updates refused"] += 1
                for _ in range(5):
                    name = json.loads(update := made_update(number := (number + 1) % 10, "P", active))["sha256"]
                    known[name] = variant(number)[1](FRAME[..., None].view("f4"))["denoised"].view("c8")[..., 0]
                    allowed.add(name)
                    active = service.client.offer(update)["active"]
                    allowed.intersection_update({name})
                    seen["good updates taken"] += 1

    for _ in range(kills):
        with Service(folder, "a2a", "--probe", "P", "--format", "npy,png") as service, ThreadPoolExecutor() as pool:
            assert service.client(FRAME)[1]["weights"] in allowed and not service.client.status()["weights"]["fault"]
            work = [pool.submit(send, service) for send in (send_frames, send_updates)]
            time.sleep(rng.uniform(0.05, 1))
            service.process.kill()
            for each in work:
                each.result()
        check_results(service, known, seen)
        check_store(folder, engine)
    return dict(seen)


def kill_trainers(folder, kills, engine, rng):
    seen, built_in_db = Counter(), error_db(engine(FRAME).iq, CLEAN)
    with Service(folder, "a2a") as service:
        for number in range(kills):
            service.client(FRAME, probe := f"probe {number}")
            with subprocess.Popen(
                [*COMMAND, "adapt", "--url", service.url, "--rest", "0"], stdout=subprocess.DEVNULL
            ) as trainer:
                deadline = time.monotonic() + rng.uniform(1, 7)
                for frames in count(1):
                    iq, line = service.client(FRAME, probe)
                    assert error_db(iq, CLEAN) < built_in_db + 1e-3
                    if time.sleep(0.1) or time.monotonic() > deadline:
                        seen["frames"] += frames
                        break
                assert trainer.poll() is None
                trainer.kill()
            seen["killed after an update" if line["weights"] != line["model"] else "killed before one"] += 1
        assert service.stop() == 0 and all(line["status"] == "ok" for line in service.log())
    check_store(folder, engine)
    return dict(seen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--service", type=int, default=50)
    parser.add_argument("--trainer", type=int, default=50)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary, load("a2a", "cpu") as denoiser:
        for name, kill, times in (
            ("service", kill_services, arguments.service),
            ("trainer", kill_trainers, arguments.trainer),
        ):
            print(
                f"{times} kills of the {name} broke nothing:",
                kill(Path(temporary), times, denoiser, random),
                flush=True,
            )
