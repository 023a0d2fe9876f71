from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.commands import options
from usct_edge.runtime.errors import UsctError
from usct_edge.training.commands import data_options

if TYPE_CHECKING:
    from usct_edge.runtime.a2a.engine import A2AEngine
    from usct_edge.runtime.mux.engine import MuxEngine

FOR_MAPS, FOR_IQ = ("split", "scenarios", "fit_geometry"), ("regions", "disc", "key", "axes")


@click.command()
@click.argument("model")
@click.option("--data", type=options.PATH, required=True, help="A folder of waveforms and maps, or a file of IQ.")
@click.option("--frames", type=click.IntRange(1), help="Use only this many, from all over the data.  [default: all]")
@click.option("--output", type=options.FOLDER, help="A folder for scores.json and pictures.")
@data_options.split
@click.option("--scenarios", default="all", help="Maps: with commas between, such as clean,S1,S4,dead-receivers.")
@click.option("--fit-geometry", is_flag=True, help="Maps: run a checkpoint on the geometry that first arrivals give.")
@click.option("--regions", type=options.FILE, help="IQ: a file of masks roi_signal, roi_noise, roi_faint, roi_wire.")
@click.option("--disc", multiple=True, metavar="NAME=X,Z,RADIUS", help="IQ: one such region, in mm, or else in pixels.")
@options.key
@options.axes
@options.seed
@options.device
@options.overwrite
@options.as_json
def command(model: str, device: str, as_json: bool, **given: Any) -> None:
    """Score MODEL (a .pt, .onnx or .plan file, mux or a2a): maps and probe health under faults, or denoised IQ."""
    from usct_edge.runtime.a2a.engine import A2AEngine
    from usct_edge.runtime.loading import engine_on, load
    from usct_edge.runtime.mux.engine import MuxEngine
    from usct_edge.training.reference import TorchBackend

    path = model_path(model, ".pt" if given["fit_geometry"] else ".onnx")
    is_checkpoint = path.suffix.lower() == ".pt"
    if given["fit_geometry"] and not is_checkpoint:
        raise UsctError(f"{model} has its geometry built in. --fit-geometry needs the checkpoint (.pt).")
    with engine_on(TorchBackend(path, device)) if is_checkpoint else load(path, device) as engine:
        for name in FOR_MAPS if isinstance(engine, A2AEngine) else FOR_IQ:
            if click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT:
                raise UsctError(f"--{name.replace('_', '-')} is not for this kind of model. Leave it out.")
            del given[name]
        facts = {
            "model": engine.backend.digest,
            "backend": engine.backend.name,
            "data": str(given["data"]),
            "seed": given["seed"],
        }
        if isinstance(engine, A2AEngine):
            text = _score_iq(engine, facts, **given)
        else:
            assert isinstance(engine, MuxEngine)
            text = _score_maps(engine, facts, path, device, **given)
    options.report(as_json, facts, text)


def _score_iq(
    engine: "A2AEngine",
    facts: dict[str, Any],
    data: Path,
    frames: int | None,
    output: Path | None,
    regions: Path | None,
    disc: tuple[str, ...],
    key: str | None,
    axes: str | None,
    seed: int,
    overwrite: bool,
) -> str:
    """Adds to the `facts`, and returns them as text."""
    from usct_edge.runtime.files import refuse_existing
    from usct_edge.training.a2a import evaluation

    if output is not None:
        refuse_existing(*(output / name for name in evaluation.FILES), overwrite=overwrite)
    if data.is_dir():
        raise UsctError(f"{data} is a folder, but regions belong to one scene. Name one file of IQ.")
    with engine.open_frames(data, key, axes) as iq:
        found = evaluation.evaluate(engine, iq, evaluation.chosen_regions(iq, regions, disc), frames, axes, seed)
    facts |= found.as_json()
    if output is not None:
        found.write(output, facts)
    return str(found)


def _score_maps(
    engine: "MuxEngine",
    facts: dict[str, Any],
    path: Path,
    device: str,
    data: Path,
    frames: int | None,
    output: Path | None,
    split: Path | None,
    scenarios: str,
    fit_geometry: bool,
    seed: int,
    overwrite: bool,
) -> str:
    import torch

    from usct_edge.runtime.files import refuse_existing
    from usct_edge.runtime.mux.engine import MuxEngine
    from usct_edge.training.mux import evaluation_report, faults, first_arrivals, simulation
    from usct_edge.training.mux.batches import Batches
    from usct_edge.training.mux.dataset import open_dataset
    from usct_edge.training.mux.evaluation import EnginePredictor, sweep
    from usct_edge.training.reference import TorchBackend

    if output is not None:
        refuse_existing(*(output / name for name in evaluation_report.FILES), overwrite=overwrite)
    cases = faults.chosen_scenarios(scenarios, engine.geometry)
    if not fit_geometry:
        simulation.require_geometry(data, engine.geometry)
    dataset = open_dataset(data, engine.geometry, split)
    if fit_geometry:
        dataset = dataset.under(first_arrivals.fit(dataset))
        click.echo(first_arrivals.changes(engine.geometry, dataset.geometry), err=True)
        engine = MuxEngine(TorchBackend(path, device, dataset.geometry))
    first_arrivals.check(dataset)

    predictor = EnginePredictor(engine)
    swept = sweep(predictor, Batches(dataset.spread(frames or len(dataset)), torch.device("cpu")), cases, seed)
    facts["cases"] = evaluation_report.rows(swept, predictor.findings)
    if output is not None:
        evaluation_report.write(output, facts, swept, engine.geometry)
    return evaluation_report.table(facts["cases"])
