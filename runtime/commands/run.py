import sys
from contextlib import closing
from pathlib import Path

import click

from usct_edge.runtime.commands import options
from usct_edge.runtime.errors import UsctError


@click.command()
@options.engine
@click.option("--input", "source", type=options.PATH, help="An .npy, .npz or HDF5 file, or a folder of them.")
@click.option("--output", type=options.FOLDER, help="The folder for results.  [default: out, or out-2 and so on]")
@click.option("--format", "formats", default="npy,png", help="Any of npy, png and attention, with commas between.")
@options.device
@click.option("--probe", help="The probe's name, for the log and the health report.")
@click.option("--limits", type=options.FILE, help="A TOML file of health thresholds.")
@options.key
@options.binding
@options.overwrite
@options.as_json
def command(
    engine: str,
    source: Path | None,
    output: Path | None,
    formats: str,
    device: str,
    probe: str | None,
    limits: Path | None,
    key: str | None,
    binding: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Turn waveforms into speed-of-sound maps, with the probe's health. Exits with 1 if a frame was rejected."""
    from usct_edge.runtime import results
    from usct_edge.runtime.engine import load
    from usct_edge.runtime.frames import input_files, open_frames
    from usct_edge.runtime.limits import read_limits
    from usct_edge.runtime.pipeline import process

    wanted = list(dict.fromkeys(name.strip().lower() for name in formats.split(",")))
    if unknown := [name for name in wanted if name not in results.FORMATS]:
        raise UsctError(f"There is no format named {unknown[0]!r}. Choose from: {', '.join(results.FORMATS)}.")
    output = output or options.unused("out")
    with load(engine, device, limits=read_limits(limits), binding=binding) as loaded:
        if source is None:
            raise UsctError("The engine works, but has nothing to read. Pass --input with a file or a folder.")
        files = input_files(source)
        if files == [source]:
            with open_frames(source, loaded.geometry, key):
                pass  # A run that can read nothing does not start, and so leaves earlier results alone.
        elif output.resolve() == source.resolve():
            raise UsctError("--output is the input folder, where results would be taken for input. Choose another.")
        results.clear(output, overwrite)
        with closing(results.ResultWriter(output, wanted, loaded, probe)) as writer:
            process(files, key, loaded, writer)
    counts = {name: writer.counts[name] for name in ("ok", "degraded", "rejected")}
    options.report(
        as_json,
        {"frames": writer.counts.total(), **counts, "output": output, "backend": loaded.backend.name},
        f"{counts['ok']} ok, {counts['degraded']} from a degraded probe, {counts['rejected']} rejected, "
        f"with {loaded.backend.name}. See {output / results.LOG}",
    )
    sys.exit(1 if counts["rejected"] else 0)
