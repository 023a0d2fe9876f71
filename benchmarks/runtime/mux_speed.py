"""`engine(frame)` against InversionNet on ONNX Runtime: same cores, same settings, frames that miss the cache.

    python -m benchmarks.runtime.mux_speed

The contestants take turns in short rounds, so that a busy moment on the machine falls on all of them.
"""

import argparse
import os
import sys
from collections import defaultdict

import numpy as np
import torch

from benchmarks.training.mux.rivals import InversionNet, compress
from usct_edge.export.to_onnx import trace
from usct_edge.runtime import load
from usct_edge.runtime.backends.session import open_session
from usct_edge.runtime.bundled import SAMPLE, model_path
from usct_edge.runtime.core.timing import Timing, cold_pool, seconds_each
from usct_edge.training.registry import open_checkpoint

OURS = "edge: engine(frame), with checks and health"


def on_onnx_runtime(module, example):
    session = open_session(trace(module.eval(), example, "frame", ["sos"]).SerializeToString())
    return lambda frame: session.run(None, {"frame": frame.reshape(example.shape)})


def with_numpy_preprocessing(run):
    """The other way that users deploy it: OpenPros's transform in NumPy, in place, ahead of the bare network."""
    low, high = -np.log1p(0.25e5), np.log1p(0.45e5)
    buffer = np.empty((40, 1000, 161), np.float32)

    def call(frame):
        np.log1p(np.multiply(np.abs(frame, out=buffer), 1e5, out=buffer), out=buffer)
        np.copysign(buffer, frame, out=buffer)
        np.multiply(buffer, np.float32(2 / (high - low)), out=buffer)
        return run(np.subtract(buffer, np.float32((high + low) / (high - low)), out=buffer))

    return call


class Bare(InversionNet):
    def forward(self, compressed):
        return self.decode(compressed)


def side_by_side(contestants, rounds=10, frames=20):
    """Each is a call and its frames, and the first is ours. They take turns, so a busy spell slows all alike."""
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, (call, pool) in contestants.items():
            seconds[name] += seconds_each(call, pool, frames)

    print(f"{os.cpu_count()} cores, ONNX Runtime {sys.modules['onnxruntime'].__version__}, torch {torch.__version__}\n")
    print("| | p50 (ms) | p99 (ms) | times ours |\n| --- | --- | --- | --- |")
    timings = {name: Timing.of(times) for name, times in seconds.items()}
    ours = next(iter(timings.values()))
    for name, timing in timings.items():
        print(f"| {name} | {timing.p50_ms:.1f} | {timing.p99_ms:.1f} | {timing.p50_ms / ours.p50_ms:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--frames", type=int, default=20, help="in each round")
    arguments = parser.parse_args()

    engine, counts = load("mux", "cpu"), np.load(SAMPLE)["waveforms"]
    frame = (counts * (0.42 / 32000)).astype(np.float32)  # OpenPros's scale, which InversionNet needs
    batch = torch.from_numpy(frame).reshape(1, *engine.geometry.frame_shape)
    bare = on_onnx_runtime(Bare(engine.geometry), compress(batch))
    pools = {array.dtype: cold_pool(lambda _, array=array: array) for array in (frame, frame.astype("f2"), counts)}
    single = pools[frame.dtype]
    contestants = {
        OURS: (engine, single),
        "edge, float16 frames": (engine, pools[np.dtype("f2")]),
        "edge, int16 frames": (engine, pools[counts.dtype]),
        "edge in eager PyTorch": (open_checkpoint(model_path("mux", ".pt")).run, single),
        "InversionNet, preprocessing in the graph": (on_onnx_runtime(InversionNet(engine.geometry), batch), single),
        "InversionNet, preprocessing in NumPy": (with_numpy_preprocessing(bare), single),
        "InversionNet without its preprocessing": (bare, single),
        "reading the frame once, on one core": (np.max, single),
    }
    side_by_side(contestants, arguments.rounds, arguments.frames)


if __name__ == "__main__":
    main()
