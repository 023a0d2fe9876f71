"""`usct-edge doctor`: check this machine's installation and, with --prove, test the bundled models on it."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from usct_edge.runtime.commands import options
from usct_edge.runtime.core.errors import UsctError

if TYPE_CHECKING:
    from usct_edge.calibration.readiness import Verdict


@click.command()
@click.option("--prove", is_flag=True, help="Also build, check and time both bundled models in each precision.")
@click.option(
    "--output",
    type=options.FILE,
    callback=options.ending_in(".json"),
    help="The report to write.  [default with --prove: doctor.json, or -2 and so on]",
)
@options.binding
@options.overwrite
@options.as_json
def command(prove: bool, output: Path | None, binding: str, overwrite: bool, as_json: bool) -> None:
    """Report what this machine can run, and how to fix what it cannot.

    Exits with 1 if it can run no model, or if a step of the proof fails. Exits with 2 if the proof cannot start.
    """
    from usct_edge.calibration import readiness
    from usct_edge.runtime.core.files import refuse_existing

    output = output or (options.unused("doctor", ".json") if prove else None)
    refuse_existing(*filter(None, [output]), overwrite=overwrite)
    verdicts = readiness.examine(binding)
    facts = readiness.machine()
    facts["checks"] = {name: verdict._asdict() for name, verdict in verdicts.items()}
    lines = (f"{'yes' if ok else 'no':4}{name}: {detail}" for name, (ok, detail) in verdicts.items())
    click.echo("\n".join([facts["machine"], *lines]))
    _save(output, facts)
    passed = any(verdict.ok for name, verdict in verdicts.items() if name.startswith("run"))
    summary = ""
    if prove:
        passed, summary = _prove(facts, verdicts, binding, output)
    if output is not None:
        summary = f"{summary} The report is {output}.".strip()
    if summary or as_json:
        options.report(as_json, facts | {"report": output}, summary)
    sys.exit(0 if passed else 1)


def _prove(
    facts: dict[str, Any], verdicts: dict[str, "Verdict"], binding: str, output: Path | None
) -> tuple[bool, str]:
    """Run the proof and record it in `facts`. Return whether it passed, and a one-sentence summary."""
    from usct_edge.calibration import proof, readiness

    builds = verdicts[readiness.BUILD_PLANS]
    runs = verdicts[readiness.RUN_PLANS]
    if facts["gpu"] and not runs.ok:
        raise UsctError(f"No plan can be proved on this GPU. {runs.detail.rstrip('.')}. The report is {output}.")
    if runs.ok:
        click.echo("Building six plans. On a GPU each can take minutes.")
    record: dict[str, Any] = {"plans_ran": runs.ok, "finished": False, "passed": False, "steps": []}
    facts["proof"] = record
    for step in proof.prove(proof.PlanSupport(builds.ok, runs.ok, binding)):
        click.echo(step)
        record["steps"].append(step._asdict())
        _save(output, facts)  # Save after every step, because a driver can crash the process.
    failed = sum(not step["ok"] for step in record["steps"])
    record |= {"finished": True, "passed": not failed}
    _save(output, facts)
    outcome = f"{failed} of {len(record['steps'])} steps FAILED" if failed else "Every step passed"
    where = "with TensorRT plans" if runs.ok else "with ONNX Runtime on the CPU. No plan was run, as there is no GPU"
    return not failed, f"{outcome}, {where}."


def _save(output: Path | None, facts: dict[str, Any]) -> None:
    from usct_edge.runtime.core.files import atomic_write

    if output is not None:
        atomic_write(output, json.dumps(facts, indent=2).encode())
