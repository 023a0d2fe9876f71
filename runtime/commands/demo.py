from contextlib import closing
from pathlib import Path

import click

from usct_edge.runtime.commands import options
from usct_edge.runtime.files import refuse_existing, whole


@click.command()
@click.option("--output", type=options.FOLDER, help="The folder for results.  [default: demo-output, or -2 and so on]")
@options.device
@options.overwrite
def command(output: Path | None, device: str, overwrite: bool) -> None:
    """Run both bundled models on simulated scans, and draw the results beside the truth."""
    from usct_edge.runtime import results

    output = output or options.unused("demo-output")
    pictures = output / "demo.png", output / "denoised.png"
    refuse_existing(*pictures, overwrite=overwrite)
    for folder in (output, output / "a2a"):
        results.clear(folder, overwrite)
    _maps(output, pictures[0], device)
    backend = _denoise(output / "a2a", pictures[1], device)
    click.echo(f"Ran with {backend}. The pictures are {pictures[0]} and {pictures[1]}")


def _maps(output: Path, picture: Path, device: str) -> None:
    import numpy as np

    from usct_edge.runtime.bundled import SAMPLE
    from usct_edge.runtime.geometry import SOFT_TISSUE_BELOW_M_S
    from usct_edge.runtime.loading import open_backend
    from usct_edge.runtime.mux.engine import MuxEngine
    from usct_edge.runtime.mux.figures import side_by_side
    from usct_edge.runtime.results import ResultWriter

    with np.load(SAMPLE) as sample:
        frame, truth = sample["waveforms"], sample["sos"].astype(np.float32)
    damaged = frame.copy()
    damaged[[1, 4, 7, 11, 14, 17]] = 0  # three of the body probe's transmitters
    damaged[10:30, :, 60:68] = 0  # eight of the rectal probe's receivers

    maps = {"True map\n(simulated)": truth}
    with (
        MuxEngine(open_backend("mux", device)) as engine,
        closing(ResultWriter(output, ["npy", "png"], engine)) as writer,
    ):
        for index, (name, scan) in enumerate((("Healthy probe", frame), ("Damaged probe", damaged))):
            result = engine(scan)
            writer.accept(SAMPLE, index, result, engine.geometry)
            error, health = abs(result.sos - truth)[truth < SOFT_TISSUE_BELOW_M_S].mean(), result.health
            maps[f"{name}\nerror {error:.1f} m/s"] = result.sos
            click.echo(
                f"{name}: soft-tissue error {error:.1f} m/s in {result.latency_ms:.0f} ms; {health.verdict}, "
                f"failed transmitters {health.failed_transmitters}, failed receivers {health.failed_receivers}"
            )
    with whole(picture) as partial:
        side_by_side([maps], engine.geometry).savefig(partial, dpi=110)


def _denoise(output: Path, picture: Path, device: str) -> str:
    import numpy as np

    from usct_edge.runtime.a2a.figures import side_by_side
    from usct_edge.runtime.bundled import IQ_SAMPLE
    from usct_edge.runtime.loading import load
    from usct_edge.runtime.results import ResultWriter

    with np.load(IQ_SAMPLE) as sample:
        truth = sample["clean_compound"] @ [1, 1j]
    with load("a2a", device) as engine, engine.open_frames(IQ_SAMPLE) as frames:
        result = engine(frames[0])
        with closing(ResultWriter(output, ["npy", "png"], engine)) as writer:
            writer.accept(IQ_SAMPLE, 0, result, frames.grid)
        images = {"Plain compound": frames[0].mean(0), "Denoised": result.iq.mean(0)}
    errors = [20 * np.log10(np.linalg.norm(image - truth) / np.linalg.norm(truth)) for image in images.values()]
    click.echo(f"Denoiser: error from {errors[0]:.1f} dB to {errors[1]:.1f} dB in {result.latency_ms:.0f} ms")
    images = {
        f"{name}\nerror {error:.1f} dB": image for (name, image), error in zip(images.items(), errors, strict=True)
    }
    with whole(picture) as partial:
        side_by_side([{"Noise-free\n(simulated)": truth} | images], [frames.grid], 2.6).savefig(partial, dpi=110)
    return engine.backend.name
