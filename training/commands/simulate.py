from pathlib import Path

import click

from usct_edge.runtime.commands import options


@click.group()
def command() -> None:
    """Make phantoms and their waveforms."""


@command.command()
@click.option("--output", type=options.FOLDER, required=True, help="The data set's folder.")
@click.option("--count", type=click.IntRange(1, 999_999), default=16, help="How many phantoms the folder should hold.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Use another for each set that must not overlap.")
@click.option(
    "--fidelity", type=click.Choice(["fast", "medium", "fine"]), default="fast", help="fine is OpenPros's grid."
)
@click.option("--geometry", type=options.FILE, help="A TOML file.  [default: OpenPros's]")
@click.option("--map", "own_map", type=options.FILE, help="Simulate this map in m/s, and no phantoms.")
@click.option("--dtype", type=click.Choice(["float32", "float16"]), default="float32", help="Of the stored waveforms.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, help="Processes. Several keep a GPU busy.")
@options.device
@options.as_json
def usct(
    output: Path,
    count: int,
    seed: int,
    fidelity: str,
    geometry: Path | None,
    own_map: Path | None,
    dtype: str,
    workers: int,
    device: str,
    as_json: bool,
) -> None:
    """Simulate pelvis phantoms in OpenPros's file layout. Run it again to resume, or to raise the count."""
    from usct_edge.runtime.geometry import read_geometry
    from usct_edge.training import simulation
    from usct_edge.training.devices import choose_device

    recipe, where = simulation.Recipe(read_geometry(geometry), seed, fidelity, dtype), choose_device(device)
    if own_map is None:
        made = simulation.write_phantoms(output, recipe, count, where, workers)
    else:
        simulation.write_scan(output, recipe, own_map, where)
        made = count = 1
    options.report(
        as_json,
        {"output": output, "simulated": made, "already_there": count - made},
        f"Simulated {made} frames into {output} on {where}; {count - made} were already there.",
    )
