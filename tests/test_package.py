"""The layout's rules, and the package as it is installed."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.iq_scenes import scene
from tests.support.service import COMMAND, eventually
from usct_edge.runtime import Client
from usct_edge.runtime.cli import COMMANDS

ROOT = Path(__file__).parent.parent
PACKAGES = ["runtime", "training", "export", "calibration"]
WITHOUT_TRAINING = """
import sys
sys.modules.update(dict.fromkeys(["torch", "deepwave", "pymust", "onnxscript"]))
from usct_edge.runtime.cli import main
main()
"""


def on_a_cart(*arguments, cwd):
    command = [sys.executable, "-c", WITHOUT_TRAINING, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_help_loads_nothing_heavy():
    script = f"""
import sys
from usct_edge.runtime.cli import main
for command in ([], *([name] for name in {list(COMMANDS)})):
    main([*command, "--help"], standalone_mode=False)
assert not {{"numpy", "torch", "onnxruntime", "matplotlib"}} & set(sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).count(b"Usage:") == 1 + len(COMMANDS)


def test_a_cart_needs_no_pytorch_and_is_told_how_to_get_it(tmp_path):
    for command in ("demo", "report demo-output", "bench --frames 1", "doctor"):
        assert on_a_cart(*command.split(), cwd=tmp_path).returncode == 0, command
    assert "train" not in on_a_cart("export", "tensorrt", "mux", "--output", "m.plan", cwd=tmp_path).stderr
    refused = on_a_cart("export", "onnx", "mux", "--output", "m.onnx", cwd=tmp_path)
    assert refused.returncode == 2 and "pip install '.[train]'" in refused.stderr and "Traceback" not in refused.stderr


def test_a_wheel_holds_every_file_and_runs_the_demo_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "out", "out-*", "demo-*"),
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    shutil.unpack_archive(next(source.glob("dist/*.whl")), tmp_path / "site", "zip")
    for package in PACKAGES:
        ours, shipped = (
            {p.relative_to(top) for p in top.rglob("*.*")}
            for top in (source / package, tmp_path / "site/usct_edge" / package)
        )
        assert ours == shipped
    script = "from usct_edge.runtime import cli; print(cli.__file__); cli.main(['demo'])"
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, text=True
    )
    assert str(tmp_path / "site") in output and "failed transmitters [1, 4, 7]" in output
    assert (tmp_path / "demo-output/demo.png").exists()


def test_the_readmes_commands_and_python_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runtime").symlink_to(ROOT / "runtime")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    shell = "".join(block for block in re.findall(r"```sh\n(.*?)```", readme, re.DOTALL) if "--live" not in block)
    # All but those that train MUX-USCT at full size, or need its result.
    commands = re.findall(r"^usct-edge ((?!.*(?:phantoms|mux\.)).*)$", shell, re.MULTILINE)
    assert len(commands) >= 9
    for command in commands:
        cli(*shlex.split(command, comments=True))
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(code, scope := {})
    assert scope["result"].health.verdict == "ok"


@pytest.mark.xdist_group("the default port")
def test_the_readmes_live_commands_work_together(cli, tmp_path):
    """Its live demo has a test of its own."""
    (block,) = re.findall(
        r"```sh\nusct-edge demo --live.*?\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL
    )
    run, adapt, rollback = (shlex.split(line, comments=True)[1:] for line in block.splitlines())
    started = [subprocess.Popen([*COMMAND, *each], cwd=tmp_path, stdout=subprocess.PIPE) for each in (run, adapt)]
    try:
        assert b"Serving" in started[0].stdout.readline()
        own = Client()(frame := scene()[0])[1]["weights"]
        eventually(lambda: not Client().status()["weights"]["built_in"])
        assert Client()(frame)[1]["weights"] != own
        cli(*rollback)
        assert Client()(frame)[1]["weights"] == own
    finally:
        for process in started:
            process.terminate()
            process.communicate()
    assert [process.returncode for process in started] == [0, 0]


def test_every_link_in_the_manual_leads_somewhere():
    links = 0
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")):
        for name, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^#)"]*)#?([^)"]*)', page.read_text("utf-8")):
            target, links = page.parent / name if name else page, links + 1
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
    assert links > 50


def test_whatever_a_benchmark_imports_from_the_package_exists():
    nodes = [node for path in ROOT.glob("benchmarks/**/*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("usct_edge")]
    assert len(imports) > 30
    for node in imports:
        exec(ast.unparse(node), {})
