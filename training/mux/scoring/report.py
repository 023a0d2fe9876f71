"""An evaluation as a table, as JSON, as curves and as maps side by side."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from string import Formatter
from typing import Any

import msgspec
from tabulate import tabulate

from usct_edge.runtime.core.files import atomic_path, atomic_write
from usct_edge.runtime.models.mux.image import map_image
from usct_edge.training.mux.scoring.metrics import Scores
from usct_edge.training.mux.scoring.sweep import EnginePredictor
from usct_edge.training.mux.simulation.faults import Case

FILES = "scores.json", "curves.png", "maps.png", "geometry-used.toml"
COLUMNS = {
    "MAE": "{mae:.1f}",
    "soft MAE": "{soft_mae:.1f}",
    "RMSE": "{rmse:.1f}",
    "SSIM": "{ssim:.4f}",
    "PCC": "{pcc:.4f}",
    "lesions found": "{lesions_found}/{lesions}",
    "invented": "{lesions_invented}",
    "contrast": "{contrast_recovered:.0%}",
    "+/-": "{mean_uncertainty_m_s:.1f}",
    "covered": "{uncertainty_coverage:.0%}",
    "degraded": "{degraded}",
    "rejected": "{rejected}",
    "failures found": "{found}/{failed_elements}",
    "false": "{wrongly_named}",
}


def rows(scores: Mapping[Case, Scores], predictor: EnginePredictor) -> list[dict[str, Any]]:
    """Return one JSON row for each case, with its errors, probe health, lesion scores and uncertainty."""
    return [
        {"scenario": case[0], "level": case[1], **asdict(errors), **predictor.tallies[case].as_json()}
        for case, errors in scores.items()
    ]


def regions(predictor: EnginePredictor) -> list[dict[str, Any]]:
    """Return one JSON row for each region of each clean frame, with its measured and true speeds."""
    return [
        {"frame": number, "region": name, **found._asdict(), "true_mean_m_s": round(truth, 1)}
        for number, measured in enumerate(predictor.measured)
        for name, (found, truth) in measured.items()
    ]


def region_lines(predictor: EnginePredictor) -> list[str]:
    """Return one line of text for each region of each clean frame, with its measured and true speeds."""
    return [
        f"{name} in frame {number}: {found}. The truth is {truth:.0f} m/s."
        for number, measured in enumerate(predictor.measured)
        for name, (found, truth) in measured.items()
    ]


def _cell(template: str, case: dict[str, Any]) -> str:
    is_missing = any(name and case[name] is None for _, name, *_ in Formatter().parse(template))
    return "-" if is_missing else template.format(**case)


def table(cases: list[dict[str, Any]]) -> str:
    """Format the result of `rows` as a text table with a footer."""
    rows = [
        [f"{case['scenario']} {case['level']}", *(_cell(cell, case) for cell in COLUMNS.values())] for case in cases
    ]
    text = tabulate(rows, ["", *COLUMNS], "plain", disable_numparse=True, colalign=["left", *["right"] * len(COLUMNS)])
    footer = (
        f"Errors are in m/s, over all {cases[0]['frames']} frames, rejected ones included. "
        f"The best flat maps have a soft MAE of {cases[0]['flat_soft_mae']:.1f}."
    )
    return "\n".join([text, footer])


def write(
    folder: Path,
    facts: dict[str, Any],
    scores: Mapping[Case, Scores],
    predictor: EnginePredictor,
    colours: tuple[float, float],
) -> None:
    """Write the report's FILES into `folder`. `colours` is the maps' colour range, in m/s."""
    from usct_edge.runtime.models.mux.figures import side_by_side
    from usct_edge.training.mux.scoring.curves import curves

    atomic_write(folder / FILES[0], json.dumps(facts, indent=2).encode())
    with atomic_path(folder / FILES[1]) as partial:
        curves({"": {case: s.soft_mae for case, s in scores.items()}}, "soft-tissue MAE (m/s)").savefig(partial)
    levels: dict[str, list[Case]] = {}
    for case in scores:
        levels.setdefault(case[0], []).append(case)
    shown = [cases[len(cases) // 2] for cases in levels.values()]
    geometry = predictor.engine.geometry
    maps = []
    for examples in zip(*(predictor.tallies[case].examples for case in shown), strict=True):
        maps.append({"truth": map_image(examples[0].truth, None, geometry, colours)})
        for case, (_, sos, uncertainty_m_s) in zip(shown, examples, strict=True):
            maps[-1]["\n".join(case)] = map_image(sos, uncertainty_m_s, geometry, colours)
    with atomic_path(folder / FILES[2]) as partial:
        side_by_side(maps, geometry).savefig(partial, dpi=80)
    atomic_write(folder / FILES[3], msgspec.toml.encode(geometry))
