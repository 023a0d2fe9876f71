"""Every command, and the Python API, on small and large inputs that nothing was tuned to.

python -m benchmarks.commands [start python formats sizes tools]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import h5py
import hdf5storage
import numpy as np
import psutil
import scipy.io

from tests.support.iq_scenes import scene
from tests.support.service import COMMAND, full_frames
from usct_edge.runtime import load
from usct_edge.runtime.bundled import IQ_SAMPLE, SAMPLE
from usct_edge.runtime.core import timing

ODD = 5, 333, 217
QUARTER = Path(__file__).with_name("quarter.toml").resolve()


def timed(*arguments):
    """Seconds, and the peak of the memory that is not a mapped file's, in MB."""
    began, peak = time.perf_counter(), [0]
    process = psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)

    def watch():
        try:
            while True:
                peak.append((memory := process.memory_info()).rss - memory.shared)
                time.sleep(0.02)
        except psutil.Error:
            return

    threading.Thread(target=watch).start()
    errors = process.communicate()[1]
    assert process.returncode == 0, errors.decode()
    return time.perf_counter() - began, max(peak) / 1e6


def show(label, *arguments, repeats=1):
    seconds, megabytes = np.median([timed(*arguments) for _ in range(repeats)], 0)
    print(f"{label:58}{seconds:7.2f} s{megabytes:7.0f} MB", flush=True)


def run(label, model, source, formats="none", *options, repeats=1):
    arguments = "--engine", model, "--input", source, "--output", "out", "--overwrite", "--format", formats
    show(label, "run", *arguments, *options, repeats=repeats)
    shutil.rmtree("out")


def stack(frame, count, path="cine.npy"):
    np.lib.format.open_memmap(path, "w+", frame.dtype, (count, *frame.shape))[:] = frame
    os.sync()
    return path


def start():
    for arguments in (["--help"], ["run", "--help"], ["train", "a2a", "--help"], ["doctor"]):
        show(" ".join(arguments), *arguments, repeats=5)
    for formats in ("npy,png", "dicom"):
        run(f"one map, to {formats}", "mux", SAMPLE, formats, repeats=5)
        run(f"one IQ frame, to {formats}", "a2a", IQ_SAMPLE, formats, repeats=5)
    for model, source in (("mux", SAMPLE), ("a2a", IQ_SAMPLE)):
        run(f"one frame of {model}, as a service", model, source, "npy", "--port", 0, "--store", "store", repeats=5)


def python():
    with load("a2a", "cpu") as engine:
        for shape in ((2, 37, 53), (2, 333, 217), (8, 333, 217), (3, 2049, 127), (8, 512, 512), (8, 1619, 1621)):
            frame = scene(shape[0], 5, shape[1:])[0]
            for name, pool in (("", [frame]), (", complex128 in MATLAB's order", [np.asfortranarray(frame, complex)])):
                p50_ms = timing.Timing.of(timing.seconds_each(engine, pool, 9)).p50_ms
                print(
                    f"{f'engine(frame), {shape}{name}':68}{p50_ms:8.1f} ms{1e6 * p50_ms / frame.size:6.1f} ns a sample"
                )
    with load("mux", "cpu") as engine:
        (frame,) = full_frames("mux", 1)
        for name, form in (
            ("float32", frame),
            ("float64", frame.astype(float)),
            ("MATLAB's order", np.asfortranarray(frame)),
        ):
            p50_ms = timing.Timing.of(timing.seconds_each(engine, [form], 9)).p50_ms
            print(f"{f'engine(frame), map, {name}':68}{p50_ms:8.1f} ms")


def formats():
    for model, frame, count in (("a2a", scene(ODD[0], 5, ODD[1:])[0], 100), ("mux", full_frames("mux", 1)[0], 20)):
        frames = np.load(stack(frame, count))
        frames *= np.random.default_rng(0).uniform(1, 2, (count, 1, 1, 1)).astype(np.float32)
        matlab = {"iq": frames.transpose(2, 3, 1, 0)} if model == "a2a" else {"rf": frames}
        np.savez("plain.npz", frames), np.savez_compressed("zipped.npz", frames), scipy.io.savemat("v5.mat", matlab)
        hdf5storage.savemat("v73.mat", matlab, truncate_existing=True, store_python_metadata=False)
        with h5py.File("plain.h5", "w") as file:
            file["frames"] = frames
        for source in ("cine.npy", "plain.npz", "zipped.npz", "plain.h5", "v5.mat", "v73.mat"):
            run(f"{count} frames of {frame.shape} from {source}", model, source)
        own = ("npz", "mat", "dicom-cine") if model == "a2a" else ("attention",)
        for name in ("npy", "png", "dicom", "nifti", "movie", *own):
            run(f"{count} frames of {frame.shape} to {name}", model, "cine.npy", name, "--frame-rate", 20)


def sizes():
    for model, frame in (
        ("a2a", scene(ODD[0], 5, ODD[1:])[0]),
        ("mux", (full_frames("mux", 1)[0] / 2).astype(np.int16)),
    ):
        for count in (1, 100, 1000 if model == "a2a" else 400):
            run(f"{count} frames of {frame.dtype} {frame.shape}", model, stack(frame, count), "npy,png")
    for shape in ((2, 37, 53), (8, 512, 512), (8, 1619, 1621)):
        source = stack(scene(shape[0], 5, shape[1:])[0], 1)
        run(f"one frame of {shape}", "a2a", source, "npy,png")
        show(
            f"train a2a, {shape}", "train", "a2a", "--input", source, "--output", "a.pt", "--overwrite", "--keep-anyway"
        )
        show(f"eval, {shape}", "eval", "a2a", "--data", source)


def tools():
    np.save("iq.npy", [scene(ODD[0], 5, ODD[1:], seed)[0] for seed in range(6)])
    for command in (
        "demo",
        "simulate sau --output scene.npz --size 131 --apertures 3",
        "train a2a --input iq.npy --output p.pt",
        "export onnx p.pt --output p.onnx",
        "verify p.pt p.onnx --input iq.npy",
        "calibrate p.onnx --data iq.npy --precision fp16 --output p16.onnx",
        "export tensorrt p16.onnx --output p.plan",
        f"simulate usct --output phantoms --count 12 --geometry {QUARTER}",
        "train mux --data phantoms --output m.pt --epochs 2 --keep-anyway",
        "export onnx m.pt --output m.onnx",
        "eval m.onnx --data phantoms",
        "calibrate m.onnx --data phantoms --precision fp16 --output m16.onnx",
        "export onnx mux --output mux.onnx",
        "report demo-output",
        "bench --frames 20",
    ):
        show(command.replace(str(QUARTER), QUARTER.name)[:56], *command.split())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in (start, python, formats, sizes, tools):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part()
