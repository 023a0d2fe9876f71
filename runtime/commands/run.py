"""`usct-edge run`: pass frames from files, a stream or HTTP through an engine, and write the results to a folder."""

import logging
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from usct_edge.runtime.commands import channel_options, options, run_options
from usct_edge.runtime.core.errors import UsctError

if TYPE_CHECKING:
    from usct_edge.runtime.commands.assembly import Run
    from usct_edge.runtime.models.base import Model
    from usct_edge.runtime.stream.input_options import Input

FORMATS_HELP = (
    "A comma-separated list: npy, png, dicom, nifti, movie, npz, mat; for maps attention, and the first five with "
    "-uncertainty; for IQ mat-cine, dicom-cine, comparison; or none.  "
    "[default: npy,png; for a service with no --output, none]"
)


@click.command()
@run_options.engine
@run_options.source
@click.option("--output", type=options.FOLDER, help="The folder for results.  [default: out, or out-2 and so on]")
@click.option("--format", "formats", help=FORMATS_HELP)
@channel_options.channels
@click.option(
    "--channels-like",
    "like",
    type=options.FILE,
    help="A scan of channel data. Bare arrays, from any source, are then taken as frames of its pulse sequence.",
)
@run_options.labels
@run_options.service
@click.option(
    "--store",
    type=options.FOLDER,
    help="The folder of probes' weights.  [default for a service: your user state folder]",
)
@options.overwrite
@options.as_json
def command(
    engine: run_options.EngineOptions,
    source: run_options.InputOptions,
    output: Path | None,
    formats: str | None,
    channels: channel_options.ChannelArguments,
    like: Path | None,
    labels: run_options.LabelOptions,
    service: run_options.ServiceOptions,
    store: Path | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Turn waveforms into maps with the probe's health, or denoise IQ or channel data.

    With no --input, it serves HTTP and a console until it is stopped. It exits with 1 if a frame was rejected.
    """
    from usct_edge.runtime.commands.assembly import Run
    from usct_edge.runtime.models.registry import model_of
    from usct_edge.runtime.probes.roster import Roster
    from usct_edge.runtime.probes.store import default_folder
    from usct_edge.runtime.stream.ownership import Resumes, owned_folder
    from usct_edge.runtime.writers.formats import chosen_formats

    frame_source = source.checked()
    serves = frame_source is None or service.asks_for_http
    formats = formats or ("none" if serves and output is None else "npy,png")
    with ExitStack() as resources:
        # Every check that can stop the run comes before earlier results are cleared.
        if any(value is not None for value in channels) and not like and (not frame_source or frame_source.is_stream):
            raise UsctError("Channel data from a stream or over HTTP needs a sample scan. Pass --channels-like.")
        model = model_of(resources.enter_context(engine.load()), channels.checked(like))
        if like:
            _compile_beamformer(model)
        wanted = chosen_formats(formats, model.formats())
        model.require_formats(wanted)
        if frame_source and not frame_source.is_timed and any(kind.needs_times for kind in wanted.values()):
            raise UsctError("A DICOM cine states the time between its frames. Pass --frame-rate.")
        defaults = labels.checked(model)
        files = frame_source.files(model, output, resources) if frame_source else []
        access = service.open_http(resources) if serves else None
        igtl = service.open_igtl(resources)
        roster = Roster(model, store or (default_folder() if serves else None), defaults.probe)
        if store and not serves:
            roster.require_stored(defaults.probe)
        watched = frame_source.path if frame_source and frame_source.watch else None
        resumes = Resumes.of(watched, model.engine.manifest) if watched or not frame_source else None
        folder = resources.enter_context(owned_folder(output, overwrite, resumes, files))
        is_live = not (frame_source and frame_source.can_wait)
        run = Run(roster, folder, wanted, defaults, is_live, access, igtl, resumes, watched)
        facts, text = _run_to_end(run, frame_source, files)
    options.report(as_json, facts, text)
    sys.exit(1 if facts["rejected"] or facts["failed_writes"] else 0)


def _compile_beamformer(model: "Model[Any]") -> None:
    """Beamform one frame of zeros, so that the first live frame does not wait for seconds."""
    import numpy as np

    from usct_edge.runtime.channels.beamformer import beamformer_for

    like = model.channel_options.like
    assert like is not None
    beamformer_for(like)(np.zeros((*like.sequence.shape, 1 + like.sequence.is_iq), np.float32))


def _run_to_end(run: "Run", frame_source: "Input | None", files: list[Path]) -> tuple[dict[str, Any], str]:
    """Run until the input ends or a signal arrives. Return the report as a dict for JSON, and as text."""
    from usct_edge.runtime.stream.progress import Progress
    from usct_edge.runtime.stream.shutdown import Shutdown
    from usct_edge.runtime.writers.log import LOG

    model = run.roster.model
    with (
        Shutdown() as shutdown,
        closing(Progress(None if run.is_live else len(files))) as progress,
        run.started(shutdown) as (pipeline, output),
    ):
        pipeline.watchers.append(progress.see)
        _announce(run)
        if output.first_number:
            click.echo(f"Resuming in {run.folder}, from frame {output.first_number}.", err=True)
        if frame_source:
            frames = frame_source.frames(model, files, shutdown.stopping, progress.expect, output.journal)
            pipeline.feed(map(run.labels.label, frames))
        signalled = shutdown.wait()
    if signalled and not run.is_live:
        raise UsctError(f"Stopped before the end of the input. The first {pipeline.taken} frames are in {run.folder}.")

    counts = pipeline.counts
    backend = model.engine.backend.name
    facts: dict[str, Any] = {"frames": pipeline.taken, **counts, "stopped": signalled, "failed_writes": output.unsaved}
    lines = []
    if last := progress.last_measured:
        measured = last.measurements()
        facts["regions"] = {name: found._asdict() for name, found in measured.items()}
        lines = [f"{name} in frame {last.ticket.number}: {found}" for name, found in measured.items()]
    parts = [f"{counts['ok']} ok", f"{counts['degraded']} from a degraded probe", f"{counts['rejected']} rejected"]
    if run.is_live:
        parts.append(f"{counts['dropped']} dropped")
    if output.unsaved:
        parts.append(f"{output.unsaved} failed writes")
    lines.append(f"{'Stopped. ' if signalled else ''}{', '.join(parts)}, with {backend}. See {run.folder / LOG}")
    return facts | {"output": run.folder, "backend": backend}, "\n".join(lines)


def _announce(run: "Run") -> None:
    if run.access:
        click.echo(
            f"Serving on {run.access.url} with {run.roster.model.engine.backend.name}. The log is in {run.folder}"
        )
        if run.access.is_exposed:
            logging.warning("Frames and the token cross the network unencrypted. Pass --tls-cert.")
    if run.igtl:
        click.echo("OpenIGTLink on {}:{}".format(*run.igtl.getsockname()))
