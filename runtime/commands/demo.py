from pathlib import Path

import click

from usct_edge.runtime.commands import options


@click.command()
@click.option("--output", type=options.FOLDER, help="The folder for results.  [default: demo-output, or -2 and so on]")
@options.device
@options.overwrite
def command(output: Path | None, device: str, overwrite: bool) -> None:
    """Run the bundled model on a simulated scan, as it is and with a damaged probe, and draw both beside the truth."""
    from contextlib import closing

    import numpy as np

    from usct_edge.runtime import results
    from usct_edge.runtime.bundled import SAMPLE
    from usct_edge.runtime.engine import load
    from usct_edge.runtime.figures import side_by_side
    from usct_edge.runtime.files import refuse_existing, whole
    from usct_edge.runtime.geometry import SOFT_TISSUE_BELOW_M_S

    output = output or options.unused("demo-output")
    picture = output / "demo.png"
    refuse_existing(picture, overwrite=overwrite)
    with np.load(SAMPLE) as sample:
        frame, truth = sample["waveforms"], sample["sos"].astype(np.float32)
    damaged = frame.copy()
    damaged[[1, 4, 7, 11, 14, 17]] = 0  # three of the body probe's transmitters
    damaged[10:30, :, 60:68] = 0  # eight of the rectal probe's receivers

    maps = {"True map\n(simulated)": truth}
    with load("mux", device) as engine:
        results.clear(output, overwrite)
        with closing(results.ResultWriter(output, ["npy", "png"], engine)) as writer:
            for index, (name, scan) in enumerate((("Healthy probe", frame), ("Damaged probe", damaged))):
                result = engine(scan)
                writer.accept(SAMPLE, index, result)
                error, health = abs(result.sos - truth)[truth < SOFT_TISSUE_BELOW_M_S].mean(), result.health
                maps[f"{name}\nerror {error:.1f} m/s"] = result.sos
                click.echo(
                    f"{name}: soft-tissue error {error:.1f} m/s in {result.latency_ms:.0f} ms; {health.verdict}, "
                    f"failed transmitters {health.failed_transmitters}, failed receivers {health.failed_receivers}"
                )
    with whole(picture) as partial:
        side_by_side([maps], engine.geometry).savefig(partial, dpi=110)
    click.echo(f"Ran with {engine.backend.name}. The picture is {picture}")
