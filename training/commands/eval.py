from pathlib import Path

import click

from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.commands import options
from usct_edge.runtime.errors import UsctError
from usct_edge.training.commands import data_options


@click.command()
@click.argument("model")
@data_options.data
@data_options.split
@click.option("--frames", type=click.IntRange(1), help="Use only this many, from all over the data.  [default: all]")
@click.option("--scenarios", default="all", help="With commas between, such as clean,S1,S4,dead-receivers.")
@click.option("--output", type=options.FOLDER, help="A folder for scores.json, curves.png and maps.png.")
@click.option("--fit-geometry", is_flag=True, help="Run a checkpoint on the geometry that the first arrivals give.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the faults.")
@options.device
@options.overwrite
@options.as_json
def command(
    model: str,
    data: Path,
    split: Path | None,
    frames: int | None,
    scenarios: str,
    output: Path | None,
    fit_geometry: bool,
    seed: int,
    device: str,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Score MODEL (a .pt, .onnx or .plan file, or mux) and its probe health, clean and under probe faults."""
    import torch

    from usct_edge.runtime.engine import Engine, load
    from usct_edge.runtime.files import refuse_existing
    from usct_edge.training import evaluation_report, faults, first_arrivals, simulation
    from usct_edge.training.batches import Batches
    from usct_edge.training.dataset import open_dataset
    from usct_edge.training.evaluation import EnginePredictor, sweep
    from usct_edge.training.reference import TorchBackend

    path = model_path(model, ".pt" if fit_geometry else ".onnx")
    is_checkpoint = path.suffix.lower() == ".pt"
    if fit_geometry and not is_checkpoint:
        raise UsctError(f"{model} has its geometry built in. --fit-geometry needs the checkpoint (.pt).")
    if output is not None:
        refuse_existing(*(output / name for name in evaluation_report.FILES), overwrite=overwrite)
    engine = Engine(TorchBackend(path, device)) if is_checkpoint else load(path, device)
    cases = faults.chosen_scenarios(scenarios, engine.geometry)
    if not fit_geometry:
        simulation.require_geometry(data, engine.geometry)
    dataset = open_dataset(data, engine.geometry, split)
    if fit_geometry:
        dataset = dataset.under(first_arrivals.fit(dataset))
        click.echo(first_arrivals.changes(engine.geometry, dataset.geometry), err=True)
        engine = Engine(TorchBackend(path, device, dataset.geometry))
    first_arrivals.check(dataset)

    with engine:
        predictor = EnginePredictor(engine)
        swept = sweep(predictor, Batches(dataset.spread(frames or len(dataset)), torch.device("cpu")), cases, seed)
    rows = evaluation_report.rows(swept, predictor.findings)
    facts = {
        "model": engine.backend.digest,
        "backend": engine.backend.name,
        "data": str(data),
        "seed": seed,
        "cases": rows,
    }
    if output is not None:
        evaluation_report.write(output, facts, swept, engine.geometry)
    options.report(as_json, facts, evaluation_report.table(rows))
