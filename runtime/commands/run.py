import logging
import sys
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from usct_edge.runtime.commands import options
from usct_edge.runtime.errors import UsctError
from usct_edge.runtime.service import LOOPBACK, PORT

if TYPE_CHECKING:
    from usct_edge.runtime.engine import Engine
    from usct_edge.runtime.job import Job
    from usct_edge.runtime.regions import Regions

SLICER_PORT = 18944
ANY_PORT = click.IntRange(0, 65535)
FORMATS_HELP = (
    "With commas between: npy, png, dicom, nifti, movie, npz, mat; for maps attention, and the first five with "
    "-uncertainty; for IQ mat-cine, dicom-cine, comparison; or none.  "
    "[default: npy,png; for a service with no --output, none]"
)


def _reference(context: click.Context, option: click.Parameter, text: str | None) -> float | str | None:
    try:
        return text and float(text)
    except ValueError:
        return text  # a name, which the engine checks


def _regions(engine: "Engine", file: Path | None, discs: tuple[str, ...]) -> "Regions":
    from usct_edge.runtime.regions import chosen_regions

    if not (file or discs):
        return {}
    if (grid := engine.result_grid) is None:
        raise UsctError("run measures --disc and --regions in maps. For IQ, pass them to usct-edge eval.")
    return chosen_regions((len(grid.rows_m), len(grid.columns)), grid, file, discs)


@click.command()
@options.engine
@click.option("--input", "source", type=options.PATH, help="A file, a folder, or - for .npy frames on standard input.")
@click.option("--output", type=options.FOLDER, help="The folder for results.  [default: out, or out-2 and so on]")
@click.option("--format", "formats", help=FORMATS_HELP)
@options.device
@click.option("--probe", help="The probe's name, for the log, the health report and its own weights.")
@click.option("--limits", type=options.FILE, help="A TOML file of health thresholds, for maps.")
@options.colour_range
@options.disc
@options.regions
@options.dynamic_range
@click.option(
    "--reference",
    callback=_reference,
    help="B-mode's 0 dB: steady through a cine, each peak, or a magnitude.  [default: steady]",
)
@options.pixel_mm
@options.key
@options.axes
@click.option("--watch", is_flag=True, help="Go on taking the files that appear in the input folder.")
@click.option("--live", is_flag=True, help="Drop old frames of a stream or watched folder, where they would wait.")
@click.option(
    "--replay", type=options.Number(1e-3, 1e5), metavar="HZ", help="Take the input at this rate, as if it were live."
)
@click.option("--loop", is_flag=True, help="Replay it without end.")
@click.option(
    "--frame-rate",
    type=options.Number(1e-3, 1e5),
    metavar="HZ",
    help="At which recorded frames were acquired, for clips.",
)
@click.option("--serve", is_flag=True, help="Serve the console and take updates even though there is an --input.")
@click.option("--host", help=f"Where to listen. Any but loopback needs a token.  [default: {LOOPBACK}]")
@click.option("--port", type=ANY_PORT, help=f"0 takes any that is free.  [default: {PORT}]")
@options.token
@click.option("--tls-cert", type=options.FILE, help="A PEM certificate, to serve HTTPS.")
@click.option("--tls-key", type=options.FILE, help="Its key, unless that is in the same file.")
@click.option("--igtl", type=ANY_PORT, is_flag=False, flag_value=SLICER_PORT, metavar="[PORT]", help="Serve 3D Slicer.")
@click.option("--store", type=options.FOLDER, help="Of probes' weights.  [default for a service: in your state folder]")
@options.binding
@options.overwrite
@options.as_json
def command(
    engine: str,
    source: Path | None,
    output: Path | None,
    formats: str | None,
    device: str,
    probe: str | None,
    limits: Path | None,
    colour_range: tuple[float, float] | None,
    disc: tuple[str, ...],
    regions: Path | None,
    dynamic_range: float | None,
    reference: float | str | None,
    pixel_mm: str | None,
    key: str | None,
    axes: str | None,
    watch: bool,
    live: bool,
    replay: float | None,
    loop: bool,
    frame_rate: float | None,
    serve: bool,
    host: str | None,
    port: int | None,
    token_file: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    igtl: int | None,
    store: Path | None,
    binding: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Turn waveforms into maps with the probe's health, or denoise IQ. Exits with 1 if a frame was rejected.

    With no --input, it serves HTTP and a console until it is stopped.
    """
    from usct_edge.runtime.formats import chosen
    from usct_edge.runtime.loading import load
    from usct_edge.runtime.mux.limits import read_limits
    from usct_edge.runtime.service.access import Access, is_loopback, listening, read_token
    from usct_edge.runtime.stream import results
    from usct_edge.runtime.stream.ending import Ending
    from usct_edge.runtime.stream.inputs import Input
    from usct_edge.runtime.stream.labels import Labels, read_spacing
    from usct_edge.runtime.stream.log import LOG
    from usct_edge.runtime.stream.progress import Progress
    from usct_edge.runtime.stream.running import running
    from usct_edge.runtime.updates.keeper import Keeper, checked_name
    from usct_edge.runtime.updates.store import default_folder

    given = source and Input(source, key, axes, watch, live, replay, frame_rate, loop)
    if not given and any((key, axes, watch, live, replay, frame_rate, loop)):
        raise UsctError(
            "--key, --axes, --watch, --live, --replay, --loop and --frame-rate describe an --input. Pass one."
        )
    if replay and frame_rate:
        raise UsctError("--replay sets the frame rate. Leave out --frame-rate.")
    serve = serve or not given or any(option is not None for option in (host, port, token_file, tls_cert, tls_key))
    formats = formats or ("none" if serve and output is None else "npy,png")
    output, host = output or options.unused("out"), LOOPBACK if host is None else host
    settings: dict[str, Any] = {"colour_range_m_s": colour_range}
    settings |= {"limits": limits and read_limits(limits), "dynamic_range_db": dynamic_range, "reference": reference}
    last_served: deque[Job] = deque(maxlen=1)
    with ExitStack() as opened:
        # Whatever can refuse to start does so before earlier results are touched.
        loaded = opened.enter_context(load(engine, device, binding=binding, **settings))
        wanted = chosen(formats, loaded.formats())
        loaded.require_formats(wanted)
        if "dicom-cine" in wanted and given and not given.is_timed:
            raise UsctError("A DICOM cine states the time between its frames. Pass --frame-rate.")
        if pixel_mm and not loaded.frames_are_images:
            raise UsctError("--pixel-mm is for IQ. A map's spacing is its model's, so leave it out.")
        probe = checked_name(probe) or loaded.settings.get("fitted_for")
        labels = Labels(probe, read_spacing(pixel_mm) if pixel_mm else None, _regions(loaded, regions, disc))
        files = given.files(loaded, output, opened) if given else []
        access = viewers = None
        if serve:
            access = Access.open(host, PORT if port is None else port, read_token(token_file), tls_cert, tls_key)
            opened.enter_context(access.socket)
        if igtl is not None:
            import usct_edge.runtime.service.igtl  # noqa: F401 - which needs an extra

            viewers = opened.enter_context(listening(LOOPBACK, igtl, "--igtl"))
        keeper = Keeper(loaded, probe, store or (default_folder() if serve else None))
        if store and not serve:
            keeper.require_stored(probe)
        results.clear(output, overwrite, files)

        can_wait = bool(given and given.can_wait)
        writer = results.ResultWriter(output, wanted, loaded, probe, live=not can_wait)
        ending, progress = opened.enter_context(Ending()), Progress(len(files) if can_wait else None)
        with closing(progress), running(keeper, writer, labels, ending, access, viewers) as pipeline:
            pipeline.watchers.append(progress.see)
            if labels.regions:
                pipeline.watchers.append(lambda job: last_served.append(job) if job.status == "ok" else None)
            if access:
                click.echo(f"Serving on {access.url} with {loaded.backend.name}. The log is in {output}")
                if not (access.tls or is_loopback(host)):
                    logging.warning("Frames and the token cross the network unencrypted. Pass --tls-cert.")
            if viewers:
                click.echo(f"OpenIGTLink on {LOOPBACK}:{viewers.getsockname()[1]}")
            if given:
                pipeline.feed(map(labels.label, given.jobs(loaded, files, ending.stopping, progress.expect)))
            signalled = ending.wait()
    counts = pipeline.counts
    if signalled and can_wait:
        raise UsctError(f"Stopped before the end of the input. The first {pipeline.taken} frames are in {output}.")
    measured = [(job.number, *each) for job in last_served for each in job.measurements().items()]
    for number, name, found in () if as_json else measured:
        click.echo(f"{name} in frame {number}: {found}")
    options.report(
        as_json,
        {
            "frames": pipeline.taken,
            **counts,
            "stopped": signalled,
            "failed_writes": writer.unsaved,
            **({"regions": {name: found._asdict() for _, name, found in measured}} if measured else {}),
            "output": output,
            "backend": loaded.backend.name,
        },
        "Stopped. " * signalled
        + f"{counts['ok']} ok, {counts['degraded']} from a degraded probe, {counts['rejected']} rejected"
        + f", {counts['dropped']} dropped" * (not can_wait)
        + f", {writer.unsaved} failed writes" * bool(writer.unsaved)
        + f", with {loaded.backend.name}. See {output / LOG}",
    )
    sys.exit(1 if counts["rejected"] or writer.unsaved else 0)
