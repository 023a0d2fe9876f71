"""Imports run one way, and shared code knows neither model. Imports inside functions count too."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each part may import only those before it.
PARTS = {
    "runtime": [
        *("core", "bundled", "cli", "readers", "channels", "backends", "engines", "writers", "models", "probes"),
        *("stream", "service", "commands"),
    ],
    "training": ["shared", "a2a", "mux", "registry", "commands"],
    "export": [
        "checkpoints",
        "criteria",
        "equivalence",
        "tensorrt",
        "saving",
        "to_onnx",
        "a2a",
        "verification",
        "commands",
    ],
    "calibration": ["cases", "ranges", "lowering", "search", "readiness", "proof", "commands"],
}
ORDER = [f"{package}.{part}" for package, parts in PARTS.items() for part in parts]
# Beside the registries, only the commands and the signature of `load` may name a model.
MAY_NAME_A_MODEL = re.compile(r".*\.(registry|commands\..*)|runtime|runtime\.models\.loading")


@pytest.fixture(scope="module")
def imports():
    """Return the modules of ours that each module imports, all without the `usct_edge` before their names."""
    paths = [path.relative_to(ROOT) for package in PARTS for path in (ROOT / package).rglob("*.py")]
    modules = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    found = {}
    for module, path in modules.items():
        names = set()
        for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                whole = {f"{node.module}.{alias.name}" for alias in node.names}
                names |= {name if name.removeprefix("usct_edge.") in modules else node.module for name in whole}
        found[module] = {name.removeprefix("usct_edge.") for name in names if name.startswith("usct_edge.")}
    return found


def models_in(module):
    return {"mux", "a2a"} & set(module.split("."))


def test_no_import_runs_back(imports):
    def rank(module):
        return ORDER.index(".".join(module.split(".")[:2]))

    pairs = [(module, other) for module, others in imports.items() if "." in module for other in others]
    assert len(pairs) > 500 and [pair for pair in pairs if rank(pair[1]) > rank(pair[0])] == []


def test_no_modules_import_each_other_in_a_circle(imports):
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_shared_code_knows_neither_model_and_neither_knows_the_other(imports):
    pairs = [(module, other) for module, others in imports.items() for other in others if models_in(other)]
    strays = [(a, b) for a, b in pairs if models_in(a) != models_in(b) and not MAY_NAME_A_MODEL.fullmatch(a)]
    assert pairs and strays == []


def test_both_models_have_the_same_plan():
    plans = [{path.parent.name for path in (ROOT / "training" / model).glob("*/*.py")} for model in ("mux", "a2a")]
    assert plans == [{"models", "data", "simulation", "fitting", "scoring"}] * 2
