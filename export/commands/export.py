from pathlib import Path
from typing import TYPE_CHECKING

import click

from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.commands import options
from usct_edge.runtime.errors import UsctError
from usct_edge.runtime.files import refuse_existing

if TYPE_CHECKING:
    from usct_edge.runtime.backends.tensorrt_package import Package


@click.group()
def command() -> None:
    """Turn a checkpoint into ONNX, or ONNX into a TensorRT plan."""


def _require_suffix(output: Path, suffix: str) -> None:
    if output.suffix.lower() != suffix:
        raise UsctError(f"{output} does not end in {suffix}, by which engines are recognised. Rename the --output.")


@command.command()
@click.argument("checkpoint")
@click.option("--output", type=options.FILE, required=True, help="The .onnx file to write.")
@options.overwrite
@options.as_json
def onnx(checkpoint: str, output: Path, overwrite: bool, as_json: bool) -> None:
    """Export CHECKPOINT (a .pt file, or mux), and compare the result with PyTorch. Exits with 1 if they differ."""
    from usct_edge.export.to_onnx import export_onnx
    from usct_edge.runtime.manifest import sha256

    _require_suffix(output, ".onnx")
    refuse_existing(output, overwrite=overwrite)
    difference = export_onnx(model_path(checkpoint, ".pt"), output)
    options.report(
        as_json,
        {"output": output, "sha256": sha256(output.read_bytes()), "largest_difference_m_s": difference},
        f"Wrote {output}. ONNX Runtime is within {difference:.2g} m/s of PyTorch.",
    )


@command.command()
@click.argument("model")
@click.option(
    "--output", type=options.FILE, required=True, help="The .plan file to write. Its manifest goes beside it."
)
@click.option("--workspace-mb", type=click.IntRange(1, 1 << 20), default=1024, help="The GPU scratch memory to allow.")
@click.option("--timing-cache", type=options.FILE, help="A file that keeps kernel timings, to speed later builds.")
@click.option("--package", type=click.Choice(["tensorrt", "tensorrt_rtx"]), help="[default: the first one installed]")
@options.overwrite
@options.as_json
def tensorrt(
    model: str,
    output: Path,
    workspace_mb: int,
    timing_cache: Path | None,
    package: "Package | None",
    overwrite: bool,
    as_json: bool,
) -> None:
    """Build a plan from MODEL (an .onnx file, or mux) on the machine that will run it."""
    from usct_edge.export.to_tensorrt import export_plan
    from usct_edge.runtime.backends.tensorrt_package import builder_package
    from usct_edge.runtime.manifest import plan_manifest_path

    _require_suffix(output, ".plan")
    beside = plan_manifest_path(output)
    refuse_existing(output, beside, overwrite=overwrite)
    package, _ = builder_package(package)
    click.echo("Building the plan. On a GPU this can take minutes.", err=True)
    manifest, difference = export_plan(model_path(model, ".onnx"), output, package, workspace_mb, timing_cache)
    builder = f"{manifest.tensorrt_package} {manifest.tensorrt_version}"
    checked = "It was compiled but not run, as there is no GPU here."
    if difference is not None:
        checked = f"On {manifest.gpu} it is within {difference:.2g} m/s of ONNX Runtime."
    options.report(
        as_json,
        {
            "output": output,
            "manifest": beside,
            "sha256": manifest.plan_sha256,
            "builder": builder,
            "gpu": manifest.gpu,
            "largest_difference_m_s": difference,
        },
        f"Wrote {output} and {beside} with {builder}. {checked}",
    )
