"""`usct-edge calibrate`: convert an FP32 ONNX model to FP16 or INT8 within an error budget."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from usct_edge.runtime.commands import channel_options, options
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.outputs import Role

if TYPE_CHECKING:
    from usct_edge.calibration.search import Calibration
    from usct_edge.runtime.core.manifest import Precision

ROUNDS = 3


@click.command()
@click.argument("model")
@click.option("--data", type=options.PATH, required=True, help="A file or folder of your own frames.")
@click.option("--precision", type=click.Choice(["fp16", "int8"], case_sensitive=False), required=True)
@click.option(
    "--output", type=options.FILE, required=True, callback=options.ending_in(".onnx"), help="The file to write."
)
@click.option("--mean", type=float, help="The mean error allowed in any frame.  [default: 1 m/s, or 0.5 dB]")
@click.option(
    "--worst", type=float, help="The mean error allowed in a frame's worst 0.1% of pixels.  [default: 50 m/s, or 12 dB]"
)
@click.option("--phase", type=float, help="The mean phase error allowed, for A2A.  [default: 0.05 rad]")
@click.option(
    "--target",
    type=click.Choice(["gpu", "cpu"]),
    default="gpu",
    help="With gpu, INT8 is mixed with FP16; with cpu, with FP32.",
)
@click.option(
    "--frames", type=click.IntRange(2), default=24, help="The maximum number of frames to use. A third are held out."
)
@options.key
@options.axes
@channel_options.channels
@options.device
@options.overwrite
@options.as_json
def command(
    model: str,
    data: Path,
    precision: "Precision",
    output: Path,
    mean: float | None,
    worst: float | None,
    phase: float | None,
    target: str,
    frames: int,
    key: str | None,
    axes: str | None,
    channels: channel_options.ChannelArguments,
    device: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Lower the precision of MODEL (an .onnx file, mux or a2a) as far as an error budget allows on your frames.

    Exits with 1, and writes nothing, if the budget cannot be met.
    """
    import math
    from functools import partial
    from itertools import chain

    import msgspec

    from usct_edge.calibration.search import Search
    from usct_edge.export.criteria.registry import criteria_of
    from usct_edge.export.verification.report import finding_as_json
    from usct_edge.runtime.bundled import model_path
    from usct_edge.runtime.core import timing
    from usct_edge.runtime.core.files import atomic_path, refuse_existing
    from usct_edge.runtime.core.manifest import sha256
    from usct_edge.runtime.models.loading import load
    from usct_edge.runtime.models.registry import model_of
    from usct_edge.runtime.readers.selection import Selection

    source = model_path(model, ".onnx")
    if source.suffix.lower() != ".onnx":
        raise UsctError(f"{source} is not an ONNX file. Make one with: usct-edge export onnx")
    if output.resolve() == source.resolve():
        raise UsctError("--output is the model itself, whose single-precision weights would be lost. Choose another.")
    refuse_existing(output, overwrite=overwrite)
    with load(source, "cpu") as engine:
        if engine.manifest.precision != "fp32":
            raise UsctError(
                f"{source} is already {engine.manifest.precision}. Calibrate the file that it was made from."
            )
        criteria = criteria_of(engine.manifest)
        overrides = {
            name: limit for name, limit in (("mean", mean), ("worst", worst), ("phase_rad", phase)) if limit is not None
        }
        if not all(0 < limit < math.inf for limit in overrides.values()):
            raise UsctError("A limit of the budget is not a positive number. Check --mean, --worst and --phase.")
        if phase is not None and criteria.budget.phase_rad is None:
            raise UsctError("--phase is for A2A. Leave it out.")
        budget = msgspec.structs.replace(criteria.budget, **overrides)
        selection = Selection.of(
            data, partial(model_of(engine, channels.checked()).open_frames, key=key, axes=axes), frames
        )
        calibration = Search(source, engine, criteria, precision, budget).run(
            selection, precision == "fp16" or target == "gpu"
        )

    with atomic_path(output) as temporary:
        temporary.write_bytes(calibration.model)
        with load(source, device) as original, load(temporary, device) as reduced:
            # The two models alternate, so that background load slows both equally.
            rounds = [
                [timing.seconds_each(each, [calibration.example], 3) for each in (original, reduced)]
                for _ in range(ROUNDS)
            ]
    times_ms = [timing.Timing.of([*chain(*seconds)]).p50_ms for seconds in zip(*rounds, strict=True)]
    facts = {
        "output": output,
        "sha256": sha256(calibration.model),
        "precision": precision,
        "budget": msgspec.to_builtins(budget) | {"unit": criteria.unit},
        "frames": {"calibration": calibration.frames[0], "held_out": calibration.frames[1]},
        "layers": [layer._asdict() for layer in calibration.layers],
        "held_out": [finding_as_json(each.finding) | {"case": each.case} for each in calibration.held_out],
        "speed": {
            "backend": reduced.backend.name,
            "source_ms": times_ms[0],
            "result_ms": times_ms[1],
            "slower": times_ms[1] > times_ms[0],
        },
    }
    options.report(as_json, facts, _format_report(calibration, facts))


def _format_report(calibration: "Calibration", facts: dict[str, Any]) -> str:
    from tabulate import tabulate

    speed = facts["speed"]
    rows = [
        (layer.name, layer.operator, layer.work, layer.precision + (f" ({layer.reason})" if layer.reason else ""))
        for layer in calibration.layers
    ]
    lines = [tabulate(rows, ("layer", "operator", "work", "precision"), "plain", ".1%")]
    shares = {
        name: sum(layer.work for layer in calibration.layers if layer.precision == name)
        for name in ("int8", "fp16", "fp32")
    }
    lines.append(f"Of the layers' work: {', '.join(f'{share:.0%} {name}' for name, share in shares.items() if share)}.")
    lines.append(
        f"At worst, on {calibration.frames[1]} held-out frames, each also with faults, very weak and very strong:"
    )
    lines += sorted(f"  {each.finding}" for each in calibration.held_out if each.finding.role in (Role.IMAGE, None))
    lines.append(f"With {speed['backend']}, a frame takes {speed['result_ms']} ms, and took {speed['source_ms']} ms.")
    if speed["slower"]:
        lines.append("The result is SLOWER here. Use it only where its plan proves faster, with: usct-edge bench")
    return "\n".join([*lines, f"Wrote {facts['output']}."])
