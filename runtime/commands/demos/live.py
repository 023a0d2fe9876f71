"""The live demo: a MUX-USCT service whose elements fail as it runs, and an A2A service that a trainer improves."""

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

from usct_edge.runtime.bundled import CHANNEL_SAMPLE, SAMPLE
from usct_edge.runtime.channels.files import open_channels
from usct_edge.runtime.commands.assembly import Run
from usct_edge.runtime.core.errors import install_command
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.models.loading import load
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.probes.roster import Roster
from usct_edge.runtime.service import LOOPBACK
from usct_edge.runtime.service.access import Access
from usct_edge.runtime.stream import sources
from usct_edge.runtime.stream.labels import Labels
from usct_edge.runtime.stream.ownership import owned_folder
from usct_edge.runtime.stream.shutdown import Shutdown

RATE_HZ = 8
STAGE_S = 5
# A fit gains little unless some noise lies outside the echoes' band, so the added noise lies just above that band.
ADDED_NOISE = 1.5  # the noise's RMS, relative to the scan's
NOISE_BAND_HZ = 7e6, 9e6


def show(output: Path, device: str, overwrite: bool) -> None:
    """Serve both models on loopback until a signal stops them. Their logs go under `output`."""
    with ExitStack() as opened:
        shutdown = opened.enter_context(Shutdown())
        store = Path(opened.enter_context(tempfile.TemporaryDirectory()))  # Each demo starts with no updates.
        urls = {}
        for name, frames, probe in (
            ("mux", _frames_with_failing_elements(), "demo pair"),
            ("a2a", _frames_with_noise(), "demo linear"),
        ):
            roster = Roster(model_of(opened.enter_context(load(name, device))), store, probe)
            access = Access.open(LOOPBACK, 0)
            opened.enter_context(owned_folder(output / name, overwrite))
            run = Run(roster, output / name, {}, Labels(probe), is_live=True, access=access)
            pipeline, _ = opened.enter_context(run.started(shutdown))
            replayed = sources.as_live(sources.paced(sources.timed(frames, RATE_HZ), shutdown.stopping))
            pipeline.feed(map(run.labels.label, replayed))
            urls[name] = access.url
        click.echo(f"Maps: {urls['mux']}  Every {STAGE_S} s more elements fail, and then all are restored.")
        click.echo(f"Denoiser: {urls['a2a']}  Its channels have out-of-band noise added. Press Ctrl-C to stop.")
        if find_spec("torch") is None:
            click.echo(f"To see the denoiser improve, it needs a trainer. Run: {install_command('train')}")
        else:
            adapt = sys.executable, "-m", "usct_edge.runtime.cli", "adapt", "--url", urls["a2a"], "--device", device
            opened.callback(opened.enter_context(subprocess.Popen(adapt)).kill)
        shutdown.wait()


def _frames_with_failing_elements() -> Iterator[Frame]:
    with np.load(SAMPLE) as sample:
        stages = [sample["waveforms"]]
    for channels, receivers in (([3, 13], slice(None)), (slice(10, 30), slice(60, 68)), ([6, 7, 16, 17], slice(None))):
        stages.append(stages[-1].copy())
        stages[-1][channels, :, receivers] = 0
    return (Frame(SAMPLE.name, n, stages[n // (RATE_HZ * STAGE_S) % len(stages)]) for n in count())


def _frames_with_noise() -> Iterator[Frame]:
    with open_channels(CHANNEL_SAMPLE) as frames:
        frame = frames[0]
    rms = ADDED_NOISE * float(frame.std())
    transmits, samples, elements = frame.shape
    frequencies_hz = np.fft.rfftfreq(samples, 1 / frame.beamforming.sequence.sampling_hz)
    low, high = np.searchsorted(frequencies_hz, NOISE_BAND_HZ)
    spectra = np.zeros((transmits, len(frequencies_hz), elements), np.complex64)
    rng = np.random.default_rng(0)
    for n in count():
        spectra[:, low:high] = rng.standard_normal((transmits, high - low, 2 * elements), np.float32).view(np.complex64)
        noise = np.fft.irfft(spectra, samples, axis=1)
        yield Frame(CHANNEL_SAMPLE.name, n, frame + noise * (rms / noise.std()), frames.grid)
