from pathlib import Path

import click

from usct_edge.runtime.commands import options
from usct_edge.training.commands import data_options

POSITIVE = options.Number(0, 1e6, min_open=True)


@click.command()
@data_options.data
@options.checkpoint
@click.option("--preset", type=click.Choice(["edge", "paper"]), default="edge", help="The network.")
@click.option("--geometry", type=options.FILE, help="A TOML file.  [default: the data's geometry.toml, or OpenPros's]")
@click.option("--fit-geometry", is_flag=True, help="Measure element positions and time offsets from first arrivals.")
@data_options.split
@click.option("--validation-split", type=options.FILE, help="Like --split.  [default: the last 5%, at most 256 frames]")
@click.option("--epochs", type=POSITIVE, default=100, help="Passes over the data.")
@click.option("--minutes", type=POSITIVE, help="Train for this long, in place of --epochs.")
@click.option("--batch", type=click.IntRange(2), help="Frames a step in each process.  [default: 32 on a GPU, else 4]")
@click.option("--learning-rate", type=POSITIVE, help="The peak.  [default: the preset's]")
@click.option("--faults/--no-faults", default=None, help="Damage the probes at random.  [default: for edge only]")
@click.option("--mixed-precision/--single-precision", default=None, help="[default: mixed on a GPU only]")
@options.seed
@options.device
@options.overwrite
@options.as_json
def mux(
    data: Path,
    output: Path,
    preset: str,
    geometry: Path | None,
    fit_geometry: bool,
    split: Path | None,
    validation_split: Path | None,
    epochs: float,
    minutes: float | None,
    batch: int | None,
    learning_rate: float | None,
    faults: bool | None,
    mixed_precision: bool | None,
    seed: int,
    device: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Train MUX-USCT. If it is interrupted, the same command resumes it."""
    import math
    from dataclasses import asdict

    import torch

    from usct_edge.runtime.files import refuse_existing
    from usct_edge.training.devices import choose_device, device_name, process_group
    from usct_edge.training.mux import first_arrivals, simulation
    from usct_edge.training.mux.batches import Batches
    from usct_edge.training.mux.checkpoint import MUX_PRESETS, MuxCheckpoint
    from usct_edge.training.mux.dataset import training_sets
    from usct_edge.training.mux.faults import everyday_faults
    from usct_edge.training.mux.trainer import Schedule, Trainer

    refuse_existing(output, overwrite=overwrite)
    where, state = choose_device(device), output.with_name(output.name + ".resume")
    training, validation = training_sets(data, simulation.geometry_of(data, geometry), split, validation_split)
    if fit_geometry:
        fitted = first_arrivals.fit(training)
        click.echo(first_arrivals.changes(training.geometry, fitted), err=True)
        training, validation = training.under(fitted), validation.under(fitted)
    first_arrivals.check(training)

    with process_group(where) as writes:
        torch.manual_seed(seed)
        network, cuda = MUX_PRESETS[preset](training.geometry), where.type == "cuda"
        batch = batch or (32 if cuda else 4)
        processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        schedule = Schedule(
            steps=math.ceil(epochs * len(training) / (batch * processes)),
            seconds=minutes and 60 * minutes,
            batch=batch,
            learning_rate=learning_rate or network.learning_rate,
            seed=seed,
            mixed_precision=cuda if mixed_precision is None else mixed_precision,
        )
        damaging = network.trains_with_faults if faults is None else faults
        trainer = Trainer(network, Batches(training, where), schedule, everyday_faults if damaging else None)
        if trainer.resume(state) and writes:
            click.echo(f"Resuming from step {trainer.progress.step} of {state}.", err=True)
        elif writes:
            click.echo(
                f"Training on {len(training)} frames on {where}. If it stops, the same command resumes it.", err=True
            )
        scores = trainer.fit(Batches(validation, where), state)
        if not writes:
            return
        provenance = {
            "training": asdict(schedule) | {"steps": trainer.progress.step, "faults": damaging, "processes": processes},
            "data": {"frames": len(training), "simulated": simulation.summary(data)},
            "device": device_name(where),
            "validation": {"frames": len(validation), **asdict(scores)},
        }
        MuxCheckpoint(preset, network, provenance).save(output)
        state.unlink()
        options.report(
            as_json,
            {"output": output, **provenance},
            f"Wrote {output}. On {len(validation)} held-out frames: {scores}.",
        )
