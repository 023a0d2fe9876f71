"""`usct-edge train a2a` and `train a2a-start`, which fit the denoiser to a probe and pretrain it."""

from pathlib import Path

import click

from usct_edge.runtime.commands import channel_options, options
from usct_edge.runtime.core.errors import CheckError, UsctError
from usct_edge.training.commands import train_options


@click.command()
@click.option(
    "--input",
    "source",
    type=options.PATH,
    required=True,
    help="A file of sub-aperture IQ or channel data, or a folder.",
)
@train_options.checkpoint
@train_options.preset
@click.option("--probe", help="The probe's name, which the checkpoint and its engines keep.")
@click.option("--continue-from", "earlier", type=options.FILE, help="This probe's last checkpoint, to start from.")
@click.option(
    "--frames", type=click.IntRange(1, 64), default=4, help="The most frames to train on, spread over the input."
)
@train_options.keep_anyway
@options.key
@options.axes
@channel_options.channels
@options.seed
@options.device
@options.overwrite
@options.as_json
def a2a(
    source: Path,
    output: Path,
    preset: str | None,
    probe: str | None,
    earlier: Path | None,
    frames: int,
    keep_anyway: bool,
    key: str | None,
    axes: str | None,
    channels: channel_options.ChannelArguments,
    seed: int,
    device: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Fit the denoiser to a probe's own noisy frames, and save a before-and-after picture beside the checkpoint.

    The command exits with 1, and writes nothing, if the fit does not beat the plain compound on held-out data.
    """
    import time

    import torch

    from usct_edge.runtime.core.files import atomic_path, clear_abandoned, refuse_existing
    from usct_edge.runtime.models.a2a.figures import side_by_side
    from usct_edge.training.a2a.data.samples import compound, read_samples
    from usct_edge.training.a2a.fitting.fit import fit
    from usct_edge.training.a2a.models.checkpoint import A2ACheckpoint
    from usct_edge.training.shared.devices import choose_device

    picture = output.with_suffix(".png")
    start = None
    refuse_existing(output, picture, overwrite=overwrite)
    clear_abandoned(output.parent)
    if earlier is not None:
        previous = A2ACheckpoint.load(earlier)
        for name, stored, given in (("probe", previous.probe, probe), ("preset", previous.preset, preset)):
            if None not in (stored, given) and stored != given:
                raise UsctError(f"{earlier} is of the {name} {stored!r}, not {given!r}. Leave out --continue-from.")
        start = previous.network
        preset = previous.preset
        probe = probe or previous.probe
    samples, grid = read_samples(source, frames, key, axes, channels.checked())
    began = time.perf_counter()
    fitted = fit(samples, preset or "edge", probe, start, seed, choose_device(device))
    seconds = time.perf_counter() - began
    gain_db = fitted.provenance["held_out_gain_db"]
    verdict = (
        f"{'beats' if gain_db > 0 else 'does not beat'} the plain compound on held-out transmits ({gain_db:+.3f} dB)"
    )
    if gain_db <= 0 and not keep_anyway:
        raise CheckError(
            f"The fit {verdict}, so nothing was written. The frames may hold too little noise to remove, or too little "
            "tissue to learn from. Use the plain compound, or fit to other frames; --keep-anyway writes it for study."
        )
    with torch.no_grad():
        denoised = compound(fitted.network(samples[-1].pairs)["denoised"])
    with atomic_path(picture) as partial:
        side_by_side([{"Before": samples[-1].compound, "After": denoised}], [grid]).savefig(partial, dpi=110)
        fitted.save(output)
    text = f"Wrote {output} and {picture}. The fit took {seconds:.1f} s, and {verdict}."
    if fitted.provenance["kept_start"]:
        text += " It did no better than the weights that it started from, so those were kept."
    options.report(
        as_json,
        {"output": output, "picture": picture, "probe": probe, "preset": fitted.preset, "seconds": round(seconds, 2)}
        | fitted.provenance,
        text,
    )


@click.command("a2a-start")
@train_options.checkpoint
@click.option(
    "--scanners",
    type=click.IntRange(1),
    default=600,
    help="The number of random scanners. Each has six scenes and takes 30 MB.",
)
@click.option("--size", type=click.IntRange(64, 256), default=256, help="The side of each scene, in pixels.")
@click.option("--minutes", type=options.Number(0, 1e5, min_open=True), default=8, help="The training time.")
@click.option("--steps", "most_steps", type=click.IntRange(1), help="Train for this many steps, in place of --minutes.")
@click.option("--batch", type=click.IntRange(2), default=64)
@options.seed
@options.device
@options.overwrite
@options.as_json
def a2a_start(
    output: Path,
    scanners: int,
    size: int,
    minutes: float,
    most_steps: int | None,
    batch: int,
    seed: int,
    device: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Pretrain the weights that every edge denoiser starts from, on simulated scenes. This made the bundled a2a."""
    import numpy as np
    import torch

    from usct_edge.runtime.core.files import clear_abandoned, refuse_existing
    from usct_edge.training.a2a.fitting.pretraining import USUAL_SHAPE, pretrain
    from usct_edge.training.a2a.models.checkpoint import A2ACheckpoint
    from usct_edge.training.a2a.simulation.examples import Bank
    from usct_edge.training.shared.devices import choose_device, device_name

    refuse_existing(output, overwrite=overwrite)
    clear_abandoned(output.parent)
    torch_device = choose_device(device)
    torch.manual_seed(seed)
    network, steps = pretrain(
        Bank(scanners, size, np.random.default_rng(seed), torch_device), 60 * minutes, batch, most_steps
    )
    provenance = {
        "scanners": scanners,
        "size": size,
        "steps": steps,
        "batch": batch,
        "seed": seed,
        "device": device_name(torch_device),
    }
    A2ACheckpoint("edge", network, provenance, None, USUAL_SHAPE).save(output)
    options.report(as_json, {"output": output, **provenance}, f"Wrote {output}, after {steps} steps.")
