"""`usct-edge simulate`, which makes USCT waveforms or synthetic-aperture IQ."""

from pathlib import Path

import click

from usct_edge.runtime.commands import options
from usct_edge.runtime.core.errors import UsctError

MAX_IQ_SAMPLES = 1 << 28  # 2 GB


@click.group()
def command() -> None:
    """Make phantoms and scenes, with their waveforms or IQ."""


@command.command()
@click.option("--output", type=options.FOLDER, required=True, help="The data set's folder.")
@click.option("--count", type=click.IntRange(1, 999_999), default=16, help="How many phantoms the folder should hold.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Use different seeds for sets that must not overlap.")
@click.option(
    "--fidelity",
    type=click.Choice(["fast", "medium", "fine"]),
    default="fast",
    help="The simulation's fidelity. fine uses OpenPros's grid.",
)
@click.option("--geometry", type=options.FILE, help="A TOML file.  [default: OpenPros's]")
@click.option(
    "--map",
    "own_maps",
    type=click.Path(exists=True, path_type=Path),
    help="Simulate the maps in this file or folder, in m/s, instead of phantoms.",
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float16"]),
    default="float32",
    help="The data type of the stored waveforms.",
)
@click.option(
    "--compact", is_flag=True, help="Store only the band that the edge preset sees, in an eighth of the space."
)
@click.option(
    "--workers", type=click.IntRange(1, 256), help="The number of processes.  [default: enough for every core]"
)
@options.device
@options.as_json
def usct(
    output: Path,
    count: int,
    seed: int,
    fidelity: str,
    geometry: Path | None,
    own_maps: Path | None,
    dtype: str,
    compact: bool,
    workers: int | None,
    device: str,
    as_json: bool,
) -> None:
    """Simulate phantoms or your own maps, in OpenPros's file layout. Run it again to resume, or to raise the count."""
    from usct_edge.runtime.models.mux.geometry import read_geometry
    from usct_edge.training.mux.simulation import scans
    from usct_edge.training.shared.devices import choose_device

    recipe = scans.Recipe(read_geometry(geometry), seed, fidelity, "float16" if compact else dtype, compact)
    torch_device = choose_device("cpu" if (fidelity, device) == ("fast", "auto") else device)
    wanted = scans.phantom_scans(recipe, count) if own_maps is None else scans.own_scans(own_maps, recipe.geometry)
    made = scans.write_scans(output, recipe, wanted, torch_device, workers)
    options.report(
        as_json,
        {"output": output, "simulated": made, "already_there": len(wanted) - made},
        f"Simulated {made} frames into {output} on {torch_device}; {len(wanted) - made} were already there.",
    )


@command.command()
@click.option(
    "--output", type=options.FILE, required=True, callback=options.ending_in(".npz"), help="The file to write."
)
@click.option("--scene", type=click.Choice(["star", "circle", "lesions", "cysts", "wires", "tissue"]), default="star")
@click.option(
    "--array",
    type=click.Choice(["phased", "linear"]),
    default="phased",
    help="A 2.5 MHz phased array with diverging waves, or a 5 MHz linear array with plane waves.",
)
@click.option("--channels", "as_channels", is_flag=True, help="Write the RF channel data instead of its IQ.")
@click.option(
    "--apertures",
    type=click.IntRange(2, 8),
    default=4,
    help="The number of transmits. Each gives one sub-aperture.",
)
@click.option(
    "--snr-db", type=options.Number(-20, 100), default=10, help="The SNR in one sub-aperture, over the signal region."
)
@click.option(
    "--size",
    type=click.IntRange(64, 1024),
    default=192,
    help="The image's side in pixels. It spans 64 mm, or 32 mm with the linear array.",
)
@click.option(
    "--frames",
    type=click.IntRange(1, 1000),
    default=1,
    help="The number of frames of the scene, each with its own noise.",
)
@options.seed
@options.overwrite
@options.as_json
def sau(
    output: Path,
    scene: str,
    array: str,
    as_channels: bool,
    apertures: int,
    snr_db: float,
    size: int,
    frames: int,
    seed: int,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Simulate synthetic-aperture IQ or channel data, with its noise-free IQ and the regions that eval scores."""
    import numpy as np

    from usct_edge.runtime.core.files import atomic_open, clear_abandoned, refuse_existing
    from usct_edge.training.a2a.simulation.probes import PROBES
    from usct_edge.training.a2a.simulation.scan import Scan

    refuse_existing(output, overwrite=overwrite)
    clear_abandoned(output.parent)
    per_transmit = len(PROBES[array].record) * PROBES[array].elements if as_channels else size**2
    if frames > (most := MAX_IQ_SAMPLES // (apertures * per_transmit)):
        raise UsctError(f"A file holds at most {MAX_IQ_SAMPLES:,} samples. Ask for at most {most} frames of this size.")
    arrays = Scan(scene, apertures, size, seed, array).as_arrays(snr_db, frames, as_channels)
    with atomic_open(output) as stream:
        np.savez(stream, **arrays)
    kind, shape = ("channel data", arrays["channels"].shape) if as_channels else ("IQ", arrays["iq"].shape)
    options.report(as_json, {"output": output, "shape": shape}, f"Wrote {output}, with {kind} of shape {shape}.")
