"""Two services on replayed scans: one whose elements fail as it runs, and one that a trainer improves."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import click
import numpy as np

from usct_edge.runtime.a2a.frames import open_iq
from usct_edge.runtime.bundled import IQ_SAMPLE, SAMPLE
from usct_edge.runtime.errors import install_command
from usct_edge.runtime.job import Job
from usct_edge.runtime.loading import load
from usct_edge.runtime.service import LOOPBACK
from usct_edge.runtime.service.access import Access
from usct_edge.runtime.stream import results, sources
from usct_edge.runtime.stream.ending import Ending
from usct_edge.runtime.stream.labels import Labels
from usct_edge.runtime.stream.running import running
from usct_edge.runtime.updates.keeper import Keeper

RATE_HZ, STAGE_S = 8, 5
ADDED_NOISE = 1.0  # against the scan's own root mean square


def show(output: Path, device: str, overwrite: bool) -> None:
    with ExitStack() as opened:
        ending, urls = opened.enter_context(Ending()), {}
        store = Path(opened.enter_context(tempfile.TemporaryDirectory()))  # so that every showing starts unadapted
        for name, jobs, labels in (("mux", _failing(), Labels("demo pair")), ("a2a", _noisy(), Labels("demo P4-2"))):
            engine, access = opened.enter_context(load(name, device)), Access.open(LOOPBACK, 0)
            results.clear(output / name, overwrite)
            writer = results.ResultWriter(output / name, {}, engine, labels.probe, live=True)
            pipeline = opened.enter_context(
                running(Keeper(engine, labels.probe, store), writer, labels, ending, access)
            )
            pipeline.feed(
                map(labels.label, sources.as_live(sources.paced(sources.timed(jobs, RATE_HZ), ending.stopping)))
            )
            urls[name] = access.url
        click.echo(f"Maps: {urls['mux']}  Every {STAGE_S} s more elements fail, and then all are mended.")
        click.echo(f"Denoiser: {urls['a2a']}  It has white noise added. Press Ctrl-C to stop.")
        if find_spec("torch") is None:
            click.echo(f"To see the denoiser improve, it needs a trainer. Run: {install_command('train')}")
        else:
            adapt = sys.executable, "-m", "usct_edge.runtime.cli", "adapt", "--url", urls["a2a"], "--device", device
            opened.callback(opened.enter_context(subprocess.Popen(adapt)).kill)
        ending.wait()


def _failing() -> Iterator[Job]:
    with np.load(SAMPLE) as sample:
        stages = [sample["waveforms"]]
    for channels, receivers in (([3, 13], slice(None)), (slice(10, 30), slice(60, 68)), ([6, 7, 16, 17], slice(None))):
        stages.append(stages[-1].copy())
        stages[-1][channels, :, receivers] = 0
    return (Job(SAMPLE.name, n, stages[n // (RATE_HZ * STAGE_S) % len(stages)]) for n in count())


def _noisy() -> Iterator[Job]:
    with open_iq(IQ_SAMPLE) as frames:
        frame, grid, rng = frames[0], frames.grid, np.random.default_rng(0)
    for n in count():
        noise = rng.standard_normal((*frame.shape, 2), np.float32).view(np.complex64)[..., 0]
        yield Job(IQ_SAMPLE.name, n, frame + noise * (ADDED_NOISE * frame.std() / 2**0.5), grid)
