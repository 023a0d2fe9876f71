"""`usct-edge eval`, which scores a model on a data set."""

from typing import Any

import click
from click.core import ParameterSource

from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.commands import channel_options, options
from usct_edge.runtime.core.errors import UsctError
from usct_edge.training.commands import train_options


@click.command()
@click.argument("model")
@click.option(
    "--data", type=options.PATH, required=True, help="A folder of waveforms and maps, or a file of IQ or channel data."
)
@click.option(
    "--frames", type=click.IntRange(1), help="Use only this many frames, spread over the data.  [default: all]"
)
@click.option("--output", type=options.FOLDER, help="A folder for scores.json and pictures.")
@train_options.split
@click.option("--scenarios", default="all", help="Maps: a comma-separated list, such as clean,S1,S4,dead-receivers.")
@click.option("--fit-geometry", is_flag=True, help="Maps: run a checkpoint on the geometry that first arrivals give.")
@options.regions
@options.disc
@options.colour_range
@click.option("--frame", type=click.IntRange(0), help="IQ: score and draw this frame alone.")
@options.dynamic_range
@options.pixel_mm
@options.key
@options.axes
@channel_options.channels
@options.seed
@options.device
@options.overwrite
@options.as_json
def command(model: str, as_json: bool, **given: Any) -> None:
    """Score MODEL (a .pt, .onnx or .plan file, mux or a2a): maps and probe health under faults, or denoised IQ."""
    from usct_edge.runtime.models.loading import engine_on, open_backend
    from usct_edge.training.registry import SCORERS, open_checkpoint
    from usct_edge.training.shared.scorer import SHARED_OPTIONS, Request

    request = Request(model=model_path(model, ".pt" if given["fit_geometry"] else ".onnx"), **given)
    if request.fit_geometry and request.model.suffix.lower() != ".pt":
        raise UsctError(f"{model} has its geometry built in. --fit-geometry needs the checkpoint (.pt).")
    with engine_on(open_backend(request.model, request.device, others={".pt": open_checkpoint})) as engine:
        if engine.manifest.kind not in SCORERS:
            raise UsctError(f"There are no scores for the kind of model in {model}. Pass the one it was made from.")
        scorer = SCORERS[engine.manifest.kind]()
        for name in sorted(given.keys() - {*SHARED_OPTIONS, *scorer.own_options}):
            for option in getattr(given[name], "_fields", [name]):
                if click.get_current_context().get_parameter_source(option) != ParameterSource.DEFAULT:
                    raise UsctError(f"--{option.replace('_', '-')} is not for this kind of model. Leave it out.")
        backend = engine.backend
        facts = {"model": backend.digest, "backend": backend.name, "data": str(request.data), "seed": request.seed}
        text = scorer.score(engine, request, facts)
    options.report(as_json, facts, text)
