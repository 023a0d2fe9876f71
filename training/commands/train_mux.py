"""`usct-edge train mux`, which trains or fine-tunes MUX-USCT."""

from pathlib import Path

import click

from usct_edge.runtime.commands import options
from usct_edge.runtime.core.errors import CheckError, UsctError
from usct_edge.training.commands import train_options

# A model is written only if its soft-tissue MAE is at most this fraction of the MAE of the best flat maps.
MAX_MAE_RATIO = 0.8
POSITIVE = options.Number(0, 1e6, min_open=True)


@click.command()
@train_options.data
@train_options.checkpoint
@train_options.preset
@click.option("--continue-from", metavar="CHECKPOINT", help="Fine-tune these weights: a .pt file, or mux.")
@click.option("--geometry", type=options.FILE, help="A TOML file.  [default: the data's geometry.toml, or OpenPros's]")
@click.option("--fit-geometry", is_flag=True, help="Measure element positions and time offsets from first arrivals.")
@train_options.split
@click.option("--validation-split", type=options.FILE, help="Like --split.  [default: the last 5%, at most 256 frames]")
@click.option("--epochs", type=POSITIVE, default=100, help="Passes over the data.")
@click.option("--minutes", type=POSITIVE, help="Train for this long, in place of --epochs.")
@click.option("--batch", type=click.IntRange(2), help="Frames per step.  [default: 32 on a GPU, 16 cached, else 4]")
@click.option("--learning-rate", type=POSITIVE, help="The peak learning rate.  [default: the preset's]")
@click.option("--faults/--no-faults", default=None, help="Augment with random faults.  [default: for edge only]")
@click.option(
    "--cache/--no-cache", default=None, help="Train edge from cached features.  [default: on one CPU process]"
)
@click.option("--mixed-precision/--single-precision", default=None, help="[default: mixed where it is native]")
@train_options.keep_anyway
@options.seed
@options.device
@options.overwrite
@options.as_json
def mux(
    data: Path,
    output: Path,
    preset: str | None,
    continue_from: str | None,
    geometry: Path | None,
    fit_geometry: bool,
    split: Path | None,
    validation_split: Path | None,
    epochs: float,
    minutes: float | None,
    batch: int | None,
    learning_rate: float | None,
    faults: bool | None,
    cache: bool | None,
    mixed_precision: bool | None,
    keep_anyway: bool,
    seed: int,
    device: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Train MUX-USCT. If it is interrupted, the same command resumes it."""
    import math
    from dataclasses import asdict

    import torch

    from usct_edge.runtime.core.files import clear_abandoned, refuse_existing
    from usct_edge.training.mux.data import first_arrivals
    from usct_edge.training.mux.data.batches import Batches
    from usct_edge.training.mux.data.dataset import require_whole_band, training_sets
    from usct_edge.training.mux.data.stated_geometry import geometry_of
    from usct_edge.training.mux.fitting.feature_cache import FeatureCache
    from usct_edge.training.mux.fitting.frame_feed import FrameFeed
    from usct_edge.training.mux.fitting.starting import Start
    from usct_edge.training.mux.fitting.trainer import Schedule, Trainer
    from usct_edge.training.mux.fitting.uncertainty_fit import fit_uncertainty
    from usct_edge.training.mux.models.checkpoint import MuxCheckpoint
    from usct_edge.training.mux.models.edge import EdgeMux
    from usct_edge.training.mux.simulation import scans
    from usct_edge.training.mux.simulation.faults import everyday_faults
    from usct_edge.training.shared.devices import choose_device, device_name, has_native_half_precision, process_group

    refuse_existing(output, overwrite=overwrite)
    clear_abandoned(output.parent)
    torch_device = choose_device(device)
    start = Start.of(preset, continue_from)
    resume_file, cache_file = (output.with_name(output.name + ending) for ending in (".resume", ".cache"))
    scanner = geometry_of(data, geometry, start.geometry)
    training, validation = training_sets(data, scanner, split, validation_split)
    if fit_geometry:
        fitted = first_arrivals.fit(training)
        click.echo(first_arrivals.changes(training.geometry, fitted), err=True)
        training, validation = training.under(fitted), validation.under(fitted)
    require_whole_band(training, start.preset)
    first_arrivals.check(training)

    with process_group(torch_device) as is_main_process:
        torch.manual_seed(seed)
        network = start.network(training.geometry).to(torch_device)
        cuda = torch_device.type == "cuda"
        processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        can_cache = isinstance(network, EdgeMux) and processes == 1
        if cache and not can_cache:
            raise UsctError("--cache is for the edge preset in one process. Leave it out.")
        cache = can_cache and not cuda if cache is None else cache
        batch = batch or (32 if cuda else 16 if cache else 4)
        schedule = Schedule(
            steps=math.ceil(epochs * len(training) / (batch * processes)),
            seconds=minutes and 60 * minutes,
            batch=batch,
            learning_rate=learning_rate or start.learning_rate(network),
            seed=seed,
            mixed_precision=has_native_half_precision(torch_device) if mixed_precision is None else mixed_precision,
        )
        augmentation = everyday_faults if (network.trains_with_faults if faults is None else faults) else None
        feed: FrameFeed | FeatureCache
        if cache and isinstance(network, EdgeMux):
            network.attention.requires_grad_(False)
            feed = FeatureCache(cache_file, network, training, augmentation, seed)
        else:
            feed = FrameFeed(Batches(training, torch_device), augmentation)
        trainer = Trainer(network, feed, schedule, start.sha256)
        if trainer.resume(resume_file) and is_main_process:
            click.echo(f"Resuming from step {trainer.progress.step} of {resume_file}.", err=True)
        elif is_main_process:
            click.echo(
                f"Training on {len(training)} frames on {torch_device}. If it stops, the same command resumes it.",
                err=True,
            )
        if isinstance(feed, FeatureCache):
            feed.build()
        scores = trainer.fit(held_out := Batches(validation, torch_device), resume_file)
        if not is_main_process:
            return
        if not (keep_anyway or scores.soft_mae <= MAX_MAE_RATIO * scores.flat_soft_mae):
            raise CheckError(
                f"The model does not clearly beat a flat map, so it was not written. On {len(validation)} held-out "
                f"frames: {scores}. Delete {resume_file}, and train for longer or on more frames. To study this model, "
                "repeat the command with --keep-anyway."
            )
        factor = fit_uncertainty(network, FrameFeed(held_out, augmentation), seed)
        run_details = {
            "steps": trainer.progress.step,
            "faults": augmentation is not None,
            "processes": processes,
            "cached": cache,
        }
        provenance = {
            "training": asdict(schedule) | run_details,
            "data": {"frames": len(training), "simulated": scans.summary(data)},
            "device": device_name(torch_device),
            "validation": {"frames": len(validation), **asdict(scores), "uncertainty_factor": factor},
            "continued_from": start.provenance,
        }
        MuxCheckpoint(start.preset, network, provenance).save(output)
        resume_file.unlink()
        if isinstance(feed, FeatureCache):
            feed.delete()
        options.report(
            as_json,
            {"output": output, **provenance},
            f"Wrote {output}. On {len(validation)} held-out frames: {scores}.",
        )
