import json
import os
import re
import shutil
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import settings

from tests.support.iq_scenes import scene
from usct_edge.runtime import load
from usct_edge.runtime.bundled import SAMPLE
from usct_edge.runtime.cli import main
from usct_edge.runtime.models.mux.geometry import read_geometry

BRIEFLY = "--epochs", 3, "--batch", 2, "--keep-anyway"  # too short a training to beat a flat map
SMALL_TOML = Path(__file__).with_name("small.toml")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="Fail the GPU tests that would otherwise be skipped.")
    parser.addoption("--require-tools", action="store_true", help="The same for those that need a program on PATH.")


def pytest_configure():
    """Each parallel worker keeps to cores of its own, or their threads would wait on each other."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, mine := cores[int(worker[2:]) % len(cores) :: workers])
        os.environ["OMP_NUM_THREADS"] = str(len(mine))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all the tests of a preset, so that it is trained and exported once."""
    for item in items:
        if preset := re.search(r"\[.*\b(edge|paper)\b", item.name):
            item.add_marker(pytest.mark.xdist_group(preset[1]))


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """No test sees the user's own probe store or token."""
    with patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path_factory.mktemp("state")), USCT_EDGE_TOKEN=""):
        yield


@pytest.fixture(scope="session")
def tool(request):
    def found(*names):
        if not (path := next(filter(None, map(shutil.which, names)), None)):
            (pytest.fail if request.config.getoption("--require-tools") else pytest.skip)(f"{names[0]} is not on PATH")
        return path

    return found


@pytest.fixture(scope="session")
def needs(request):
    """`needs(condition, reason)` skips a GPU test, or fails it on a release machine."""

    def check(condition, reason):
        if not condition:
            (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def cli():
    """Run a command in this process, and hold it to an exit status. Any traceback fails the test."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="session")
def small():
    return read_geometry(SMALL_TOML)


@pytest.fixture(scope="session")
def small_data(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small") / "phantoms"
    cli("simulate", "usct", "--output", folder, "--geometry", SMALL_TOML, "--count", 12)
    return folder


@pytest.fixture(scope="session")
def small_frame(small_data, small):
    return np.load(min(small_data.glob("data/*.npy"))).reshape(small.frame_shape)


@pytest.fixture(scope="session", params=["edge", "paper"])
def checkpoint(request, cli, small_data, tmp_path_factory):
    """Each preset, briefly trained on the small geometry."""
    path = tmp_path_factory.mktemp(request.param) / "mux.pt"
    cli("train", "mux", "--data", small_data, "--output", path, "--preset", request.param, *BRIEFLY)
    return path


@pytest.fixture(scope="session")
def onnx_file(cli, checkpoint):
    cli("export", "onnx", checkpoint, "--output", checkpoint.with_suffix(".onnx"))
    return checkpoint.with_suffix(".onnx")


@pytest.fixture(scope="session")
def engine():
    with load("mux", "cpu") as bundled:
        yield bundled


@pytest.fixture(scope="session")
def sample(engine):
    """The bundled scan as float32 (path, source, time, receiver), and its true map."""
    with np.load(SAMPLE) as arrays:
        frame = arrays["waveforms"].reshape(engine.geometry.frame_shape).astype(np.float32)
        frame.flags.writeable = False
        return frame, arrays["sos"].astype(np.float32)


def fit_paper_repeatably(network, frames):
    """The published fit magnifies rounding until two CPUs give different networks, and INT8 then suits only one.

    From NumPy's random numbers and in double precision, every machine gets the same weights. Three of this seed's
    layers fit the INT8 budget alone, the best with 0.43 of it, where calibration allows 0.7.
    """
    import torch

    from usct_edge.training.a2a.fitting.paper_steps import fit_paper

    rng = np.random.default_rng(1)
    for name, weights in network.double().named_parameters():
        if name.endswith("weight"):
            _, _, inputs, size, _ = weights.shape
            weights.data = torch.from_numpy(rng.normal(0, 1 / (size * (2 * inputs) ** 0.5), weights.shape))
    with patch("usct_edge.training.a2a.fitting.paper_steps.MAX_STEPS", 30):
        steps = fit_paper(network, [frame.double() for frame in frames])
    network.float()
    return steps


@pytest.fixture(scope="session", params=["edge", "paper"])
def denoiser_checkpoint(request, cli, tmp_path_factory):
    """Each preset, fitted to one frame: `edge` in full, and `paper` for 30 steps."""
    folder, is_paper = tmp_path_factory.mktemp(f"a2a-{request.param}"), request.param == "paper"
    np.save(folder / "iq.npy", scene(shape=(64, 72))[0] if is_paper else scene()[0])
    options = "--preset", request.param, "--probe", "P4", *(["--keep-anyway"] if is_paper else [])
    with patch("usct_edge.training.a2a.fitting.fit.fit_paper", fit_paper_repeatably):
        cli("train", "a2a", "--input", folder / "iq.npy", "--output", folder / "a2a.pt", *options)
    return folder / "a2a.pt"


@pytest.fixture(scope="session")
def denoiser_onnx(cli, denoiser_checkpoint):
    cli("export", "onnx", denoiser_checkpoint, "--output", denoiser_checkpoint.with_suffix(".onnx"))
    return denoiser_checkpoint.with_suffix(".onnx")


@pytest.fixture(scope="session")
def iq_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("iq") / "iq.npy"
    np.save(path, [scene(snr_db=db, shape=(64, 72), seed=10 + n)[0] for n, db in enumerate((0, 30, 10, 20, 5, 15))])
    return path


@pytest.fixture(scope="session")
def reduced(cli, small_data, iq_file, tmp_path_factory):
    """`reduced(model, precision, *budget)` calibrates once, and gives the file and the report."""

    @cache
    def calibrated(model, precision, *budget):
        data = ("--data", iq_file) if Path(model).stem == "a2a" else ("--data", small_data, "--frames", 4)
        output = tmp_path_factory.mktemp(precision) / "reduced.onnx"
        options = "--precision", precision, "--output", output, "--device", "cpu", "--json"
        return output, json.loads(cli("calibrate", model, *data, *options, *budget).stdout)

    return calibrated
