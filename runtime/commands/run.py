import sys
from contextlib import closing
from pathlib import Path

import click

from usct_edge.runtime.commands import options
from usct_edge.runtime.errors import UsctError


@click.command()
@options.engine
@click.option("--input", "source", type=options.PATH, help="A NumPy, HDF5, MATLAB or UFF file, or a folder of them.")
@click.option("--output", type=options.FOLDER, help="The folder for results.  [default: out, or out-2 and so on]")
@click.option(
    "--format", "formats", default="npy,png", help="With commas between: npy, png; attention (maps); npz, mat (IQ)."
)
@options.device
@click.option("--probe", help="The probe's name, for the log and the health report.")
@click.option("--limits", type=options.FILE, help="A TOML file of health thresholds, for maps.")
@click.option("--dynamic-range", type=float, help="Of B-mode, in dB.  [default: 60]")
@options.key
@options.axes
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
    dynamic_range: float | None,
    key: str | None,
    axes: str | None,
    binding: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Turn waveforms into maps with the probe's health, or denoise IQ. Exits with 1 if a frame was rejected."""
    from usct_edge.runtime import results
    from usct_edge.runtime.frames import input_files
    from usct_edge.runtime.loading import load
    from usct_edge.runtime.mux.limits import read_limits
    from usct_edge.runtime.pipeline import process

    wanted = list(dict.fromkeys(name.strip().lower() for name in formats.split(",")))
    output = output or options.unused("out")
    with load(
        engine, device, limits=read_limits(limits) if limits else None, dynamic_range_db=dynamic_range, binding=binding
    ) as loaded:
        if unknown := [name for name in wanted if name not in loaded.formats]:
            raise UsctError(f"There is no format named {unknown[0]!r}. Choose from: {', '.join(loaded.formats)}.")
        if probe is not None and (fitted := loaded.settings.get("fitted_for")) not in (None, probe):
            raise UsctError(
                f"{engine} was fitted for the probe {fitted!r}, not {probe!r}. Fit one with: usct-edge train a2a"
            )
        if source is None:
            raise UsctError("The engine works, but has nothing to read. Pass --input with a file or a folder.")
        files = input_files(source)
        if files == [source]:
            with loaded.open_frames(source, key, axes):
                pass  # A run that can read nothing does not start, and so leaves earlier results alone.
        elif output.resolve() == source.resolve():
            raise UsctError("--output is the input folder, where results would be taken for input. Choose another.")
        results.clear(output, overwrite, files)
        with closing(results.ResultWriter(output, wanted, loaded, probe)) as writer:
            process(files, key, axes, loaded, writer)
    counts = {name: writer.counts[name] for name in ("ok", "degraded", "rejected")}
    options.report(
        as_json,
        {"frames": writer.counts.total(), **counts, "output": output, "backend": loaded.backend.name},
        f"{counts['ok']} ok, {counts['degraded']} from a degraded probe, {counts['rejected']} rejected, "
        f"with {loaded.backend.name}. See {output / results.LOG}",
    )
    sys.exit(1 if counts["rejected"] else 0)
