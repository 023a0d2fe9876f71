"""`usct-edge export`: convert a checkpoint to ONNX, or an ONNX file to a TensorRT plan."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.commands import channel_options, options
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.files import clear_abandoned, refuse_existing, require_writable

if TYPE_CHECKING:
    from usct_edge.export.equivalence import Difference
    from usct_edge.runtime.backends.tensorrt_package import Package


@click.group()
def command() -> None:
    """Turn a checkpoint into ONNX, add a beamformer to that, or build its TensorRT plan."""


def _parse_shape(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is not None and not re.fullmatch(r"\s*\d{1,9}(\s*[,x]\s*\d{1,9}){2}\s*", text):
        raise click.BadParameter("give three whole numbers, such as 8,512,512")
    return None if text is None else tuple(map(int, re.findall(r"\d+", text)))


def _onnx_file(model: str) -> Path:
    if (source := model_path(model, ".onnx")).suffix.lower() != ".onnx":
        raise UsctError(
            f"This command takes an .onnx file, mux or a2a, and {model} is none of these. "
            "A checkpoint becomes an .onnx file with: usct-edge export onnx"
        )
    return source


def _difference_as_json(difference: "Difference | None") -> dict[str, Any]:
    units = {"largest_difference_m_s": "m/s", "largest_difference_db": "dB"}
    return {key: difference.largest if difference and difference.unit == unit else None for key, unit in units.items()}


@command.command()
@click.argument("checkpoint")
@click.option(
    "--output", type=options.FILE, required=True, callback=options.ending_in(".onnx"), help="The .onnx file to write."
)
@click.option("--retrace", is_flag=True, help="Trace an edge denoiser instead of reusing the bundled graph.")
@options.overwrite
@options.as_json
def onnx(checkpoint: str, output: Path, retrace: bool, overwrite: bool, as_json: bool) -> None:
    """Export CHECKPOINT (a .pt file, mux or a2a), and compare the result with PyTorch. Exits with 1 if they differ."""
    from usct_edge.export.to_onnx import export_onnx
    from usct_edge.runtime.core.manifest import sha256

    refuse_existing(output, overwrite=overwrite)
    clear_abandoned(output.parent)
    difference = export_onnx(model_path(checkpoint, ".pt"), output, retrace)
    options.report(
        as_json,
        {"output": output, "sha256": sha256(output.read_bytes()), **_difference_as_json(difference)},
        f"Wrote {output}. ONNX Runtime is within {difference} of PyTorch.",
    )


@command.command("channels")
@click.argument("model")
@click.option(
    "--like", type=options.FILE, required=True, help="A scan of the pulse sequence that the engine is to take."
)
@click.option(
    "--output", type=options.FILE, required=True, callback=options.ending_in(".onnx"), help="The .onnx file to write."
)
@options.key
@options.axes
@channel_options.channels
@options.overwrite
@options.as_json
def with_beamformer(
    model: str,
    like: Path,
    output: Path,
    key: str | None,
    axes: str | None,
    channels: channel_options.ChannelArguments,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Put the beamformer into the graph of MODEL (a denoiser's .onnx file, or a2a), for use on a GPU."""
    from usct_edge.export.a2a.joining import export_with_beamformer
    from usct_edge.runtime.core.manifest import sha256

    refuse_existing(output, overwrite=overwrite)
    clear_abandoned(output.parent)
    source = _onnx_file(model)
    beamforming = channels.checked(like, key, axes).like
    assert beamforming is not None
    difference = export_with_beamformer(source, beamforming, output)
    shapes = {"frame_shape": beamforming.sequence.shape, "image_shape": beamforming.image_shape}
    options.report(
        as_json,
        {"output": output, "sha256": sha256(output.read_bytes()), **shapes, **_difference_as_json(difference)},
        f"Wrote {output}, which turns {beamforming.sequence.describe_frame()} into IQ of {beamforming.image_shape}. "
        f"It is within {difference} of the CPU's beamformer at the worst pixel.",
    )


@command.command()
@click.argument("model")
@click.option(
    "--output",
    type=options.FILE,
    required=True,
    callback=options.ending_in(".plan"),
    help="The .plan file to write. Its manifest goes beside it.",
)
@click.option(
    "--workspace-mb",
    type=click.IntRange(1, 1 << 20),
    help="The GPU scratch memory to allow.  [default: by the largest frame]",
)
@click.option("--timing-cache", type=options.FILE, help="A file that keeps kernel timings, to speed later builds.")
@click.option("--package", type=click.Choice(["tensorrt", "tensorrt_rtx"]), help="[default: the first one installed]")
@click.option(
    "--largest",
    metavar="N,H,W",
    callback=_parse_shape,
    help="The largest frame for A2A: at least 7,64,64 and at most 2^26 samples.  [default: 8,1024,1024]",
)
@click.option(
    "--fixed-weights",
    is_flag=True,
    help="Fix a denoiser's weights in the plan. It then takes no updates, and may run faster.",
)
@options.overwrite
@options.as_json
def tensorrt(
    model: str,
    output: Path,
    workspace_mb: int | None,
    timing_cache: Path | None,
    package: "Package | None",
    largest: tuple[int, ...] | None,
    fixed_weights: bool,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Build a plan from MODEL (an .onnx file, mux or a2a) on the machine that will run it."""
    from usct_edge.export.tensorrt.build import export_plan
    from usct_edge.runtime.core.manifest import plan_manifest_path

    manifest_path = plan_manifest_path(output)
    refuse_existing(output, manifest_path, overwrite=overwrite)
    clear_abandoned(output.parent)
    if timing_cache is not None:
        require_writable(timing_cache)
        clear_abandoned(timing_cache.parent)
    source = _onnx_file(model)
    manifest, difference = export_plan(source, output, package, workspace_mb, timing_cache, largest, fixed_weights)
    builder = f"{manifest.tensorrt_package} {manifest.tensorrt_version}"
    checked = "It was compiled but not run, as there is no GPU here."
    if difference is not None:
        checked = f"On {manifest.gpu} it is within {difference} of ONNX Runtime."
    largest = manifest.largest_input and manifest.largest_input[:3]
    if largest:
        checked += f" It takes frames of up to {largest}."
    options.report(
        as_json,
        {
            "largest": largest,
            "output": output,
            "manifest": manifest_path,
            "sha256": manifest.plan_sha256,
            "builder": builder,
            "gpu": manifest.gpu,
            **_difference_as_json(difference),
        },
        f"Wrote {output} and {manifest_path} with {builder}. {checked}",
    )
