"""`usct-edge report`: summarise the probe's health over a MUX-USCT run, as text and as a one-page figure."""

from pathlib import Path

import click

from usct_edge.runtime.commands import options
from usct_edge.runtime.core.errors import UsctError


@click.command()
@click.argument("results", type=options.FOLDER)
@click.option("--output", type=options.FILE, help="A .pdf or .png file.  [default: health.pdf in RESULTS, or -2...]")
@click.option("--probe", help="The probe to report on, where a service saw several.")
@options.overwrite
@options.as_json
def command(results: Path, output: Path | None, probe: str | None, overwrite: bool, as_json: bool) -> None:
    """Print the probe's health over all the frames in RESULTS, a folder that `run` wrote."""
    from usct_edge.runtime.core.files import atomic_path, refuse_existing
    from usct_edge.runtime.models.mux.history import read_history
    from usct_edge.runtime.models.mux.history_page import page

    output = output or (results / "health.pdf" if overwrite else options.unused(str(results / "health"), ".pdf"))
    if output.suffix.lower() not in (".pdf", ".png"):
        raise UsctError(f"{output} ends in neither .pdf nor .png. Rename the --output.")
    refuse_existing(output, overwrite=overwrite)
    history = read_history(results, probe)
    with atomic_path(output) as temporary:
        page(history).savefig(temporary)
    options.report(as_json, history.as_json() | {"output": output}, "\n".join([*history.lines(), f"Wrote {output}"]))
