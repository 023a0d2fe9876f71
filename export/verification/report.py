"""Reports of a verification: a table, JSON, JUnit XML and a picture."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tabulate import tabulate

from usct_edge.export.verification.comparison import Verification
from usct_edge.runtime.core.files import atomic_path, atomic_write
from usct_edge.runtime.core.outputs import Role
from usct_edge.runtime.engines.selftest import Finding


def finding_as_json(finding: Finding) -> dict[str, Any]:
    """Return a finding as a dict for JSON. A value that is not finite becomes None."""
    value = finding.value if math.isfinite(finding.value) else None
    return {"name": finding.name, "value": value, "limit": finding.limit, "unit": finding.unit, "holds": finding.holds}


def as_json(verification: Verification) -> dict[str, Any]:
    """Return the whole verification as a dict for JSON."""
    divergence = verification.divergence
    return {
        "passed": verification.passed,
        "reference": verification.reference.as_json(),
        "candidate": verification.candidate.as_json(),
        "cases": [
            {"name": case.name, "passed": not case.faults, "findings": list(map(finding_as_json, case.findings))}
            for case in verification.cases
        ],
        "first_divergence": divergence and {"layer": divergence.layer, "operator": divergence.operator},
    }


def table(verification: Verification) -> str:
    """Return a text table with each case's image errors and result, followed by the overall verdict."""
    rows = []
    for case in verification.cases:
        errors = [finding.value for finding in case.findings if finding.role is Role.IMAGE]
        mean, worst = (errors[0], errors[-1]) if errors else (None, None)
        rows.append((case.name, mean, worst, f"FAILED: {case.faults[0]}" if case.faults else "ok"))
    unit = verification.criteria.unit
    lines = [tabulate(rows, ("", f"mean ({unit})", f"worst ({unit})", "result"), "plain", ".2g", numalign="right")]
    if verification.divergence:
        lines.append(f"The first layer that diverges is {verification.divergence}.")
    sides = (
        f"{side.path} ({side.manifest.precision}, {side.engine.backend.name})"
        for side in (verification.reference, verification.candidate)
    )
    return "\n".join([*lines, f"{' and '.join(sides)} {'agree' if verification.passed else 'DIFFER'}."])


def write_junit(path: Path, verification: Verification) -> None:
    """Write a JUnit XML file with one test case per verification case."""
    name = _printable(f"{verification.reference.path.name} against {verification.candidate.path.name}")
    failures = sum(bool(case.faults) for case in verification.cases)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name=name, tests=str(len(verification.cases)), failures=str(failures)
    )
    for case in verification.cases:
        element = ElementTree.SubElement(suite, "testcase", classname=name, name=_printable(case.name))
        if case.faults:
            ElementTree.SubElement(element, "failure", message=str(case.faults[0])).text = "\n".join(
                map(str, case.faults)
            )
    atomic_write(path, ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _printable(text: str) -> str:
    """Replace unprintable characters with "?". A file name can contain control characters, but XML cannot."""
    return "".join(character if character.isprintable() else "?" for character in text)


def write_picture(path: Path, verification: Verification) -> None:
    """Draw both images of the first mismatch, and their difference. NaN pixels are green."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    assert verification.mismatch is not None
    expected, got = verification.mismatch.images
    unit = verification.criteria.unit
    figure = Figure((11, 4.8), layout="constrained")
    figure.suptitle(_printable(f"Frame: {verification.mismatch.name}"), parse_math=False)
    low, high = np.percentile(np.nan_to_num(expected), (2, 98))
    span = np.nan_to_num(abs(got - expected), posinf=0).max() or 1
    panels = (
        ("reference", expected, "gray", low, high),
        ("candidate", got, "gray", low, high),
        ("candidate - reference", got - expected, "RdBu_r", -span, span),
    )
    for axes, (title, image, colours, least, most) in zip(figure.subplots(1, 3), panels, strict=True):
        shown = axes.imshow(image, colormaps[colours].with_extremes(bad="lime"), vmin=least, vmax=most)
        figure.colorbar(shown, ax=axes, label=unit)
        axes.set(title=title, xlabel="column", ylabel="row")
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=100)
