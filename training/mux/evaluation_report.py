"""An evaluation as a table, as JSON, as curves and as maps side by side."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from usct_edge.runtime.files import whole, write_whole
from usct_edge.runtime.geometry import Geometry
from usct_edge.training.mux.evaluation import Findings, Sweep
from usct_edge.training.mux.faults import Case

FILES = "scores.json", "curves.png", "maps.png", "geometry-used.toml"
COLUMNS = {
    "MAE": "{mae:.1f}",
    "soft MAE": "{soft_mae:.1f}",
    "RMSE": "{rmse:.1f}",
    "SSIM": "{ssim:.4f}",
    "PCC": "{pcc:.4f}",
    "degraded": "{degraded}",
    "rejected": "{rejected}",
    "failures found": "{found}/{failed_elements}",
    "false": "{wrongly_named}",
}


def rows(swept: Sweep, findings: Mapping[Case, Findings]) -> list[dict[str, Any]]:
    return [
        {"scenario": case[0], "level": case[1], **asdict(scores), **asdict(findings[case])}
        for case, scores in swept.scores.items()
    ]


def table(cases: list[dict[str, Any]]) -> str:
    lines = [["", *COLUMNS]]
    lines += [
        [f"{case['scenario']} {case['level']}", *(cell.format(**case) for cell in COLUMNS.values())] for case in cases
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in lines)
    footer = (
        f"Errors are in m/s, over all {cases[0]['frames']} frames, rejected ones included. "
        f"The best flat maps have a soft MAE of {cases[0]['flat_soft_mae']:.1f}."
    )
    return "\n".join([*text, footer])


def write(folder: Path, facts: dict[str, Any], swept: Sweep, geometry: Geometry) -> None:
    from usct_edge.runtime.mux.figures import side_by_side
    from usct_edge.training.mux.sweep_figures import curves

    write_whole(folder / FILES[0], json.dumps(facts, indent=2).encode())
    with whole(folder / FILES[1]) as partial:
        curves({"": {case: s.soft_mae for case, s in swept.scores.items()}}, "soft-tissue MAE (m/s)").savefig(partial)
    levels: dict[str, list[Case]] = {}
    for case in swept.examples:
        levels.setdefault(case[0], []).append(case)
    shown = [cases[len(cases) // 2] for cases in levels.values()]
    maps = [
        {"truth": truth} | {"\n".join(case): swept.examples[case][n] for case in shown}
        for n, truth in enumerate(swept.truth)
    ]
    with whole(folder / FILES[2]) as partial:
        side_by_side(maps, geometry).savefig(partial, dpi=80)
    write_whole(folder / FILES[3], msgspec.toml.encode(geometry))
