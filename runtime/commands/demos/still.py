"""The still demo: pictures of each model's results beside the ground truth."""

from pathlib import Path

import click
import numpy as np

from usct_edge.runtime.bundled import CHANNEL_SAMPLE, SAMPLE
from usct_edge.runtime.channels.files import open_channels
from usct_edge.runtime.commands.assembly import Run
from usct_edge.runtime.core.errors import CheckError
from usct_edge.runtime.core.files import atomic_path, refuse_existing
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.models.a2a import figures as iq_figures
from usct_edge.runtime.models.a2a.result import Result
from usct_edge.runtime.models.loading import load, open_backend
from usct_edge.runtime.models.mux import figures as map_figures
from usct_edge.runtime.models.mux.engine import MuxEngine
from usct_edge.runtime.models.mux.geometry import SOFT_TISSUE_BELOW_M_S
from usct_edge.runtime.models.mux.health import Health
from usct_edge.runtime.models.mux.image import map_image
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.probes.roster import Roster
from usct_edge.runtime.stream.ownership import owned_folder
from usct_edge.runtime.stream.shutdown import Shutdown
from usct_edge.runtime.writers.formats import chosen_formats
from usct_edge.runtime.writers.log import LOG

DYNAMIC_RANGE_DB = 50  # of the picture of the denoising


def show(output: Path, device: str, overwrite: bool) -> None:
    """Run both bundled models, write their results and pictures under `output`, and print their errors."""
    pictures = output / "demo.png", output / "denoised.png"
    refuse_existing(*pictures, overwrite=overwrite)
    with owned_folder(output, overwrite), owned_folder(output / "a2a", overwrite):
        _show_maps(output, pictures[0], device)
        backend = _show_denoising(output / "a2a", pictures[1], device)
    click.echo(f"Ran with {backend}. The pictures are {pictures[0]} and {pictures[1]}")


def _run_frames(engine: Engine, output: Path, *frames: Frame) -> list[Served]:
    """Run the frames as `run` would, with their files and their log."""
    model = model_of(engine)
    with Run(Roster(model), output, chosen_formats("npy,png", model.formats())).started(Shutdown()) as (pipeline, _):
        outcomes = [pipeline.submit(frame).result() for frame in frames]
    served = [outcome for outcome in outcomes if isinstance(outcome, Served)]
    if len(served) < len(frames):
        raise CheckError(f"A bundled scan was rejected. {output / LOG} says why. Run: usct-edge doctor")
    return served


def _show_maps(output: Path, picture: Path, device: str) -> None:
    with np.load(SAMPLE) as sample:
        frame = sample["waveforms"]
        truth = sample["sos"].astype(np.float32)
    damaged = frame.copy()
    damaged[[1, 4, 7, 11, 14, 17]] = 0  # three of the body probe's transmitters
    damaged[10:30, :, 60:68] = 0  # eight of the rectal probe's receivers
    with MuxEngine(open_backend("mux", device)) as engine:
        outcomes = _run_frames(engine, output, Frame(SAMPLE.name, 0, frame), Frame(SAMPLE.name, 1, damaged))

    maps = {"True map\n(simulated)": map_image(truth, None, engine.geometry)}
    for name, served in zip(("Healthy probe", "Damaged probe"), outcomes, strict=True):
        sos = served.result.array
        health = served.result.health
        assert isinstance(health, Health)
        error = abs(sos - truth)[truth < SOFT_TISSUE_BELOW_M_S].mean()
        maps[f"{name}\nerror {error:.1f} m/s"] = served.image
        click.echo(
            f"{name}: soft-tissue error {error:.1f} m/s in {served.result.latency_ms:.0f} ms; {health.verdict}, "
            f"failed transmitters {health.failed_transmitters}, failed receivers {health.failed_receivers}"
        )
    with atomic_path(picture) as temporary:
        map_figures.side_by_side([maps], engine.geometry).savefig(temporary, dpi=110)


def _show_denoising(output: Path, picture: Path, device: str) -> str:
    """Beamform and denoise the bundled channel data, and draw the comparison. Return the back end's name."""
    with np.load(CHANNEL_SAMPLE) as sample:
        truth = sample["clean_compound"] @ [1, 1j]
        cyst = sample["roi_noise"]
        tissue = sample["roi_signal"]
    with load("a2a", device) as engine, open_channels(CHANNEL_SAMPLE) as frames:
        (served,) = _run_frames(engine, output, Frame(CHANNEL_SAMPLE.name, 0, frames[0], frames.grid))
    result = served.result
    assert isinstance(result, Result) and result.beamformed is not None
    images = {"Plain compound": result.beamformed.mean(0), "Denoised": result.iq.mean(0)}
    errors = [20 * np.log10(np.linalg.norm(image - truth) / np.linalg.norm(truth)) for image in images.values()]
    plain_db, denoised_db, true_db = (
        20 * np.log10(image[cyst].std() / image[tissue].std()) for image in (*images.values(), truth)
    )
    click.echo(
        f"Denoiser, on channel data: error from {errors[0]:.1f} dB to {errors[1]:.1f} dB; the large cyst's contrast "
        f"from {plain_db:.0f} dB to {denoised_db:.0f} dB, where the noise-free image has {true_db:.0f} dB"
    )
    images = {
        f"{name}\nerror {error:.1f} dB": image for (name, image), error in zip(images.items(), errors, strict=True)
    }
    with atomic_path(picture) as temporary:
        panels = {"Noise-free\n(simulated)": truth} | images
        iq_figures.side_by_side([panels], [frames.grid], 2.6, DYNAMIC_RANGE_DB).savefig(temporary, dpi=110)
    return engine.backend.name
