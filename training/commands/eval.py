from typing import Any

import click
from click.core import ParameterSource

from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.commands import options
from usct_edge.runtime.errors import UsctError
from usct_edge.training.commands import data_options


@click.command()
@click.argument("model")
@click.option("--data", type=options.PATH, required=True, help="A folder of waveforms and maps, or a file of IQ.")
@click.option("--frames", type=click.IntRange(1), help="Use only this many, from all over the data.  [default: all]")
@click.option("--output", type=options.FOLDER, help="A folder for scores.json and pictures.")
@data_options.split
@click.option("--scenarios", default="all", help="Maps: with commas between, such as clean,S1,S4,dead-receivers.")
@click.option("--fit-geometry", is_flag=True, help="Maps: run a checkpoint on the geometry that first arrivals give.")
@options.regions
@options.disc
@options.colour_range
@click.option("--frame", type=click.IntRange(0), help="IQ: score and draw this frame alone.")
@options.dynamic_range
@options.pixel_mm
@options.key
@options.axes
@options.seed
@options.device
@options.overwrite
@options.as_json
def command(model: str, device: str, as_json: bool, **given: Any) -> None:
    """Score MODEL (a .pt, .onnx or .plan file, mux or a2a): maps and probe health under faults, or denoised IQ."""
    from inspect import signature

    from usct_edge.runtime.loading import engine_on, open_backend
    from usct_edge.runtime.models import MODELS, part

    path, context = model_path(model, ".pt" if given["fit_geometry"] else ".onnx"), click.get_current_context()
    if given["fit_geometry"] and path.suffix.lower() != ".pt":
        raise UsctError(f"{model} has its geometry built in. --fit-geometry needs the checkpoint (.pt).")
    with engine_on(open_backend(path, device, or_checkpoint=True)) as engine:
        if MODELS[engine.manifest.kind].scorer is None:
            raise UsctError(f"There are no scores for the kind of model in {model}.")
        score = part(engine.manifest.kind, "scorer")
        taken = signature(score).parameters.keys()
        for name in sorted(given.keys() - taken):
            if context.get_parameter_source(name) != ParameterSource.DEFAULT:
                raise UsctError(f"--{name.replace('_', '-')} is not for this kind of model. Leave it out.")
        backend = engine.backend
        facts = {"model": backend.digest, "backend": backend.name, "data": str(given["data"]), "seed": given["seed"]}
        given |= {"path": path, "device": device}
        text = score(engine, facts, **{name: given[name] for name in given.keys() & taken})
    options.report(as_json, facts, text)
