"""Kill a watched folder's run at random moments, each time followed by the same command, and account for every frame.

python -m benchmarks.runtime.resumes [--kills 300]
"""

import argparse
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import av
import numpy as np
import pydicom
from scipy.io import loadmat

from tests.support.iq_scenes import scene
from tests.support.service import COMMAND, eventually
from usct_edge.runtime import load
from usct_edge.runtime.writers.log import read_log

OPTIONS = "run --engine a2a --input in --watch --format npy,movie,dicom-cine,mat-cine --frame-rate 20"
FRAME = scene(shape=(32, 40))[0]


def lines(path):
    return list(read_log(path)) if path.exists() else []


def frames_in(path, kind):
    if kind == "movie":
        with av.open(path) as movie:
            return sum(1 for _ in movie.decode(video=0))
    return int(pydicom.dcmread(path).NumberOfFrames) if kind == "dicom-cine" else loadmat(path)["frame"].size


def kill_watchers(folder, kills, rng, cine_frames=24):
    """Each input frame is FRAME times a gain of its own, by which its result is known. Return the counts."""
    (folder / "in").mkdir()
    output, gains, logged = folder / "out", {}, 0

    def start():
        return subprocess.Popen([*COMMAND, *OPTIONS.split()], cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)

    def count_lines():
        return (output / "frames.jsonl").read_bytes().count(b"\n") if (output / "frames.jsonl").exists() else 0

    with (folder / "errors.txt").open("w") as errors:
        for number in range(kills):
            while len(gains) < logged + cine_frames:
                name, first = f"scan{len(gains)}.npy", len(gains) + 1
                own = np.arange(first, first + (1 if rng.random() < 0.3 else cine_frames), dtype=np.float32)
                np.save(folder / "in" / name, (own[:, None, None, None] * FRAME).squeeze())
                gains |= {(name, index): gain for index, gain in enumerate(own)}
            with start() as process:
                if number % 5 == 4:  # One in five is killed while it starts, or while it clears up after the last.
                    time.sleep(rng.uniform(0.2, 0.9))
                else:
                    eventually(lambda: count_lines() > logged)  # noqa: B023
                    time.sleep(rng.uniform(0, 0.15))
                process.kill()
            logged = count_lines()
        with start() as process:
            np.save(folder / "in/z.npy", FRAME * (len(gains) + 1))
            gains["z.npy", 0] = len(gains) + 1
            eventually(lambda: count_lines() >= len(gains))
            process.terminate()
    assert process.returncode == 0, (folder / "errors.txt").read_text()

    log, clips = lines(output / "frames.jsonl"), lines(output / "clips.jsonl")
    assert Counter((line["source"], line["index"]) for line in log) == Counter(gains.keys())
    assert [line["frame"] for line in log] == list(range(len(gains)))
    level = abs(load("a2a", "cpu")(FRAME).iq).mean()
    for line in log:
        gain = abs(np.load(output / line["files"]["npy"])).mean() / level
        assert abs(gain - gains[line["source"], line["index"]]) < 0.2, line
    in_clips = {kind: [] for kind in ("movie", "dicom-cine", "mat-cine")}
    for line in clips:
        ((kind, name),) = line["files"].items()
        assert frames_in(output / name, kind) == line["frames"], line
        in_clips[kind] += range(line["first_frame"], line["last_frame"] + 1)
    assert all(sorted(numbers) == list(range(len(gains))) for numbers in in_clips.values())
    listed = {name for line in (*log, *clips) for name in line["files"].values()}
    records = {".lock", ".journal.sqlite", "run.json", "frames.jsonl", "clips.jsonl"}
    assert {path.name for path in output.iterdir()} == listed | records and len(list(folder.glob("out*"))) == 1
    return {"kills": kills, "frames": len(gains), "clips": len(clips)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    with tempfile.TemporaryDirectory() as temporary:
        counts = kill_watchers(Path(temporary), parser.parse_args().kills, np.random.default_rng(0))
    print(f"{counts}: every frame has exactly one result, and is in exactly one clip of each format")
