"""Each model's results beside the truth."""

from contextlib import closing
from pathlib import Path

import click
import numpy as np

from usct_edge.runtime.a2a import figures as iq_figures
from usct_edge.runtime.bundled import IQ_SAMPLE, SAMPLE
from usct_edge.runtime.engine import Engine
from usct_edge.runtime.files import refuse_existing, whole
from usct_edge.runtime.formats import chosen
from usct_edge.runtime.geometry import SOFT_TISSUE_BELOW_M_S
from usct_edge.runtime.job import Job
from usct_edge.runtime.loading import load, open_backend
from usct_edge.runtime.mux import figures as map_figures
from usct_edge.runtime.mux.engine import MuxEngine
from usct_edge.runtime.mux.health import Health
from usct_edge.runtime.mux.image import map_image
from usct_edge.runtime.stream import results
from usct_edge.runtime.stream.ending import Ending
from usct_edge.runtime.stream.pipeline import Pipeline
from usct_edge.runtime.updates.keeper import Keeper


def show(output: Path, device: str, overwrite: bool) -> None:
    pictures = output / "demo.png", output / "denoised.png"
    refuse_existing(*pictures, overwrite=overwrite)
    for folder in (output, output / "a2a"):
        results.clear(folder, overwrite)
    _maps(output, pictures[0], device)
    backend = _denoise(output / "a2a", pictures[1], device)
    click.echo(f"Ran with {backend}. The pictures are {pictures[0]} and {pictures[1]}")


def _run(engine: Engine, output: Path, *jobs: Job) -> None:
    with (
        closing(results.ResultWriter(output, chosen("npy,png", engine.formats()), engine)) as writer,
        Pipeline(Keeper(engine), writer.write, Ending()) as pipeline,
    ):
        for job in jobs:
            pipeline.submit(job)


def _maps(output: Path, picture: Path, device: str) -> None:
    with np.load(SAMPLE) as sample:
        frame, truth = sample["waveforms"], sample["sos"].astype(np.float32)
    damaged = frame.copy()
    damaged[[1, 4, 7, 11, 14, 17]] = 0  # three of the body probe's transmitters
    damaged[10:30, :, 60:68] = 0  # eight of the rectal probe's receivers
    jobs = {"Healthy probe": Job(SAMPLE.name, 0, frame), "Damaged probe": Job(SAMPLE.name, 1, damaged)}
    with MuxEngine(open_backend("mux", device)) as engine:
        _run(engine, output, *jobs.values())

    maps = {"True map\n(simulated)": map_image(truth, None, engine.geometry)}
    for name, job in jobs.items():
        sos, health = job.result.array, job.result.health
        assert isinstance(health, Health)
        error = abs(sos - truth)[truth < SOFT_TISSUE_BELOW_M_S].mean()
        maps[f"{name}\nerror {error:.1f} m/s"] = job.image
        click.echo(
            f"{name}: soft-tissue error {error:.1f} m/s in {job.result.latency_ms:.0f} ms; {health.verdict}, "
            f"failed transmitters {health.failed_transmitters}, failed receivers {health.failed_receivers}"
        )
    with whole(picture) as partial:
        map_figures.side_by_side([maps], engine.geometry).savefig(partial, dpi=110)


def _denoise(output: Path, picture: Path, device: str) -> str:
    with np.load(IQ_SAMPLE) as sample:
        truth = sample["clean_compound"] @ [1, 1j]
    with load("a2a", device) as engine, engine.open_frames(IQ_SAMPLE) as frames:
        _run(engine, output, job := Job(IQ_SAMPLE.name, 0, frames[0], frames.grid))
        images = {"Plain compound": frames[0].mean(0), "Denoised": job.result.array.mean(0)}
    errors = [20 * np.log10(np.linalg.norm(image - truth) / np.linalg.norm(truth)) for image in images.values()]
    click.echo(f"Denoiser: error from {errors[0]:.1f} dB to {errors[1]:.1f} dB in {job.result.latency_ms:.0f} ms")
    images = {
        f"{name}\nerror {error:.1f} dB": image for (name, image), error in zip(images.items(), errors, strict=True)
    }
    with whole(picture) as partial:
        iq_figures.side_by_side([{"Noise-free\n(simulated)": truth} | images], [job.grid], 2.6).savefig(
            partial, dpi=110
        )
    return engine.backend.name
