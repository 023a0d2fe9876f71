"""`eval` for maps."""

from pathlib import Path
from typing import Any

import click
import msgspec
import torch

from usct_edge.runtime.files import refuse_existing
from usct_edge.runtime.mux.engine import MuxEngine
from usct_edge.runtime.mux.image import checked_colour_range
from usct_edge.runtime.regions import chosen_regions
from usct_edge.training.mux import evaluation_report, faults, first_arrivals, simulation
from usct_edge.training.mux.batches import Batches
from usct_edge.training.mux.dataset import open_dataset
from usct_edge.training.mux.evaluation import EnginePredictor, sweep
from usct_edge.training.reference import TorchBackend


def score(
    engine: MuxEngine,
    facts: dict[str, Any],
    path: Path,
    device: str,
    data: Path,
    frames: int | None,
    output: Path | None,
    split: Path | None,
    scenarios: str,
    fit_geometry: bool,
    regions: Path | None,
    disc: tuple[str, ...],
    colour_range: tuple[float, float] | None,
    seed: int,
    overwrite: bool,
) -> str:
    """Adds to the `facts`, and returns them as text."""
    if output is not None:
        refuse_existing(*(output / name for name in evaluation_report.FILES), overwrite=overwrite)
    colours, shape = checked_colour_range(colour_range), (engine.geometry.rows, engine.geometry.columns)
    masks = chosen_regions(shape, engine.result_grid, regions, disc)
    cases = faults.chosen_scenarios(scenarios, engine.geometry)
    if not fit_geometry:
        simulation.require_geometry(data, engine.geometry)
    dataset = open_dataset(data, engine.geometry, split)
    if fit_geometry:
        dataset = dataset.under(first_arrivals.fit(dataset))
        click.echo(first_arrivals.changes(engine.geometry, dataset.geometry), err=True)
        engine = MuxEngine(TorchBackend(path, device, geometry=msgspec.to_builtins(dataset.geometry)))
    first_arrivals.check(dataset)

    predictor = EnginePredictor(engine, masks)
    scores = sweep(predictor, Batches(dataset.spread(frames or len(dataset)), torch.device("cpu")), cases, seed)
    facts["cases"] = evaluation_report.rows(scores, predictor)
    if masks:
        facts["regions"] = evaluation_report.regions(predictor)
    if output is not None:
        evaluation_report.write(output, facts, scores, predictor, colours)
    return "\n".join([evaluation_report.table(facts["cases"]), *evaluation_report.region_lines(predictor)])
