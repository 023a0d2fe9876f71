"""`usct-edge verify`: compare the outputs of two forms of one model."""

import sys
from functools import partial
from pathlib import Path

import click

from usct_edge.runtime.commands import channel_options, options


@click.command()
@click.argument("reference")
@click.argument("candidate")
@click.option("--input", "source", type=options.PATH, help="A file or folder of frames.  [default: four built-in ones]")
@click.option(
    "--frames", type=click.IntRange(1), help="Use only this many frames, spread over the input.  [default: all]"
)
@click.option("--junit", type=options.FILE, callback=options.ending_in(".xml"), help="A JUnit XML file to write.")
@click.option(
    "--picture",
    type=options.FILE,
    callback=options.ending_in(".png"),
    help="Where to draw a mismatch.  [default: difference.png, or -2 and so on]",
)
@options.key
@options.axes
@channel_options.channels
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where ONNX files run.")
@options.binding
@options.overwrite
@options.as_json
def command(
    reference: str,
    candidate: str,
    source: Path | None,
    frames: int | None,
    junit: Path | None,
    picture: Path | None,
    key: str | None,
    axes: str | None,
    channels: channel_options.ChannelArguments,
    device: str,
    binding: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Compare two forms of a model, each a .pt, .onnx or .plan file, mux or a2a. Exits with 1 if they differ."""
    from usct_edge.export.verification import report
    from usct_edge.export.verification.comparison import sides, verify
    from usct_edge.runtime.core.files import refuse_existing
    from usct_edge.runtime.models.registry import model_of
    from usct_edge.runtime.readers.selection import Selection

    refuse_existing(*filter(None, (junit, picture)), overwrite=overwrite)
    if junit is not None:
        junit.unlink(missing_ok=True)  # If this run cannot start, an earlier passing report must not remain.
    reference_side, candidate_side = sides(reference, candidate, device, binding)
    with reference_side.engine, candidate_side.engine:
        verification = verify(
            reference_side,
            candidate_side,
            Selection.of(
                source,
                partial(model_of(reference_side.engine, channels.checked()).open_frames, key=key, axes=axes),
                frames,
            ).shown("Comparing")
            if source
            else None,
        )
    facts = report.as_json(verification) | {"picture": None}
    text = report.table(verification)
    if junit is not None:
        report.write_junit(junit, verification)
    if verification.mismatch:
        facts["picture"] = picture = picture or options.unused("difference", ".png")
        report.write_picture(picture, verification)
        text += f" The picture is {picture}"
    options.report(as_json, facts, text)
    sys.exit(0 if verification.passed else 1)
