"""What release 0.3.0 stored, and what its manual showed, against today's code. That release comes from git."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from scipy.io import savemat

from tests.conftest import SMALL_TOML
from tests.support.iq_scenes import scene
from tests.support.service import Service
from usct_edge.runtime import load
from usct_edge.runtime.cli import main
from usct_edge.runtime.models.mux.synthetic import synthetic_frame
from usct_edge.training.registry import open_checkpoint

COMMIT = "09c1f7a"
ROOT = Path(__file__).parent.parent
IQ = scene(shape=(72, 80))[0]

pytestmark = pytest.mark.xdist_group("the default port")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Return a copy of that commit, in a folder that Python can import as `usct_edge`."""
    if subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"this copy of the source has no history, so it lacks commit {COMMIT}")
    folder = tmp_path_factory.mktemp("release") / "usct_edge"
    folder.mkdir()
    subprocess.run(
        ["tar", "-x"], input=subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT), cwd=folder, check=True
    )
    return folder


@pytest.fixture(scope="module")
def stored(release):
    """Return the folder in which that release stored its files, and its answers."""
    (folder := release.with_name("stored")).mkdir()
    np.save(folder / "iq.npy", IQ)
    script = [sys.executable, ROOT / "tests/support/release_0_3_0.py", SMALL_TOML]
    subprocess.run(script, cwd=folder, env=os.environ | {"PYTHONPATH": str(release.parent)}, check=True)
    return folder, dict(np.load(folder / "answers.npz"))


def test_its_checkpoints_and_onnx_files_give_the_same_results(stored, small):
    folder, answers = stored
    for name, frame in (("mux-edge.pt", answers["waveforms"]), ("mux-paper.pt", synthetic_frame(small))):
        outputs = open_checkpoint(folder / name).run(frame)
        np.testing.assert_allclose(outputs["sos"], answers[name], atol=0.5)
        assert (
            abs(outputs["sos"] - answers[name]).mean() < 0.01 < answers[name].std() and "uncertainty_m_s" not in outputs
        )
    for name in ("a2a-edge.pt", "a2a-paper.pt"):
        denoised = open_checkpoint(folder / name).run(IQ[..., None].view(np.float32))["denoised"]
        np.testing.assert_allclose(denoised, answers[name], atol=1e-5 * abs(answers[name]).max())
    np.testing.assert_allclose(
        load(folder / "mux.onnx", "cpu")(answers["waveforms"]).sos, answers["mux.onnx"], atol=1e-3
    )
    np.testing.assert_allclose(load(folder / "a2a.onnx", "cpu")(IQ).iq, answers["a2a.onnx"], atol=1e-6)


@pytest.mark.parametrize(("is_old_engine", "spacing"), [(False, ()), (True, ("--pixel-mm", "0.1,0.3"))])
def test_its_probe_store_gives_the_same_results(stored, release, cli, tmp_path, is_old_engine, spacing):
    folder, answers = stored
    engine = release / "runtime/bundled/a2a.onnx" if is_old_engine else "a2a"
    store = shutil.copytree(folder / "store", tmp_path / "store")  # Each engine then meets format 1.
    options = "--input", folder / "iq.npy", "--probe", "P", "--store", store, "--output", tmp_path
    cli("run", "--engine", engine, *options, *spacing)
    assert abs(answers["store"] - load("a2a", "cpu")(IQ).iq).max() > 0.01
    np.testing.assert_allclose(np.load(tmp_path / "iq_000000.npy"), answers["store"], atol=1e-4)


def test_its_log_gives_the_same_report(stored, cli):
    folder, _ = stored
    old, new = (
        json.loads((folder / "report.json").read_text()),
        json.loads(cli("report", folder / "run", "--json").stdout),
    )
    assert old["receivers"]["intermittently failed"] and new | {"output": None} == old | {"output": None}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    return [
        shlex.split(line, comments=True)[1:]
        for block in blocks(page, "sh")
        for line in block.splitlines()
        if line.startswith("usct-edge ")
    ]


def test_every_command_in_its_manual_is_still_understood(release, tmp_path, monkeypatch):
    """Those of its README that need no long training are also in today's, where test_package.py runs them."""
    monkeypatch.chdir(tmp_path)
    Path("my_map.npy").touch()
    shown = [words for page in release.rglob("*.md") for words in commands(page)]
    for words in shown:
        command, context = main, click.Context(main)
        while isinstance(command, click.Group):
            command, words = command.get_command(context, words[0]), words[1:]
        assert command.make_context("usct-edge", words).params
    lost = [words for words in commands(release / "README.md") if words not in commands(ROOT / "README.md")]
    assert len(shown) > 50 and all("phantoms" in words for words in lost)


def test_the_python_in_its_manual_gives_the_same_results(stored, release, tmp_path, monkeypatch):
    folder, answers = stored
    monkeypatch.chdir(tmp_path)
    Path("runtime").symlink_to(release / "runtime")
    Path("p4.onnx").symlink_to(folder / "a2a.onnx")
    savemat("cine.mat", {"iq": IQ.transpose(1, 2, 0)})

    def scopes(page):
        for code in blocks(release / page, "python"):
            # The bundled map model has been retrained since, and a plan needs a GPU.
            code = re.sub(r'load\("mux(\.plan)?"', f"load({str(folder / 'mux.onnx')!r}", code)
            exec(code, scope := {"frame": answers["waveforms"]})
            yield scope

    with Service(tmp_path, folder / "mux.onnx", "--port", 8750):
        maps = [scope["sos"] for scope in scopes("docs/service.md")]
    maps += [scope["result"].sos for page in ("README.md", "docs/running.md") for scope in scopes(page)]
    np.testing.assert_allclose(maps, [answers["mux.onnx"]] * 4, atol=1e-3)
    (scope,) = scopes("docs/denoising.md")
    np.testing.assert_allclose(scope["result"].iq, answers["a2a.onnx"], atol=1e-6)
