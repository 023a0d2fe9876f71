"""A broken install ends in one message, with the remedy for its own platform."""

import json
import sys
from types import SimpleNamespace

import pytest

from tests.support import doubles
from usct_edge.runtime import UsctError
from usct_edge.runtime.backends import bindings, installs, onnx_package, session, tensorrt_package
from usct_edge.runtime.core import gpu

JETPACK_6 = "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64\n# KERNEL_VARIANT: oot\n"
JETPACK_7 = "# R38 (release), REVISION: 2.0, GCID: 41844464, BOARD: generic, EABI: aarch64\n"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`machine(...)` gives this process a GPU, a driver for that CUDA, and those packages."""

    def become(cuda_version=13, tegra=None, packages=()):
        monkeypatch.setattr(installs, "TEGRA_RELEASE", tmp_path / "nv_tegra_release")
        if tegra:
            installs.TEGRA_RELEASE.write_text(tegra)
        monkeypatch.setattr(gpu, "driver_cuda_version", lambda: (cuda_version, 0))
        monkeypatch.setattr(installs, "installed_versions", lambda: dict.fromkeys(["usct-edge", *packages], "1"))
        return doubles.install(monkeypatch)

    session.cuda_fault.cache_clear()
    yield become
    session.cuda_fault.cache_clear()


def refusal(cli, *command):
    """The one message. Standard output holds nothing but its JSON."""
    result = cli(*command, "--json", status=2)
    assert result.stderr.count("Error:") == 1
    return json.loads(result.stdout)["error"]


def test_tensorrt_for_too_new_a_cuda_names_the_build_for_this_driver(cli, machine, monkeypatch, tmp_path):
    machine(12, packages=["tensorrt", "tensorrt-cu13", "tensorrt-cu13-libs"])
    cli("export", "tensorrt", "a2a", "--output", tmp_path / "a.plan", "--largest", "4,64,64")

    def null_pointer(logger):
        logger.log(doubles.tensorrt.ILogger.Severity.ERROR, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    for name in ("Builder", "Runtime"):
        monkeypatch.setattr(doubles.tensorrt, name, null_pointer)
    remedy = "pip uninstall tensorrt tensorrt-cu13 tensorrt-cu13-libs, then pip install '.[tensorrt-cu12]'"
    for command in (
        ("export", "tensorrt", "a2a", "--output", tmp_path / "b.plan"),
        ("bench", "--engine", tmp_path / "a.plan"),
        ("doctor", "--prove", "--output", tmp_path / "report.json"),
    ):
        assert "error: 35" in (message := refusal(cli, *command)) and remedy in message
    assert not json.loads((tmp_path / "report.json").read_text())["checks"]["run TensorRT plans"]["ok"]


@pytest.mark.parametrize(
    ("cuda_version", "tegra", "error", "remedy"),
    [
        (12, JETPACK_6, "libnvdla_compiler.so: cannot open shared object file", "apt install nvidia-l4t-dla-compiler"),
        (13, JETPACK_7, "No module named 'tensorrt'", "--system-site-packages"),
        (12, None, "No module named 'tensorrt'", "pip install '.[tensorrt-cu12]'"),
        (13, None, "No module named 'tensorrt'", "pip install '.[tensorrt]'"),
    ],
)
def test_a_tensorrt_that_does_not_import(cli, machine, monkeypatch, tmp_path, cuda_version, tegra, error, remedy):
    def fail(name):
        raise ImportError(error)

    machine(cuda_version, tegra)
    monkeypatch.setattr(tensorrt_package, "import_module", fail)
    assert remedy in refusal(cli, "export", "tensorrt", "mux", "--output", tmp_path / "m.plan")


@pytest.mark.parametrize(("tegra", "extra"), [(JETPACK_6, "jetpack6"), (JETPACK_7, "jetpack7")])
def test_missing_bindings_name_the_boards_own_extra(machine, monkeypatch, tegra, extra):
    machine(tegra=tegra)
    monkeypatch.setattr(installs, "is_installed", lambda package: False)
    with pytest.raises(UsctError, match=rf"pip install '\.\[{extra}\]'"):
        bindings.open_cuda()


def with_no_cudnn(monkeypatch):
    """The provider loads, after the library's own chatter, and the first convolution raises."""

    def convolve(*_):
        raise RuntimeError("CUDNN failure: libcudnn.so.9 could not be loaded\nin Conv")

    on_the_cpu, broken = (
        session.open_session,
        SimpleNamespace(get_providers=lambda: [session.CUDA_PROVIDER], run=convolve),
    )
    monkeypatch.setattr(session, "open_session", lambda model, cuda=False: broken if cuda else on_the_cpu(model))
    monkeypatch.setattr(session.onnxruntime, "get_available_providers", lambda: [session.CUDA_PROVIDER])
    monkeypatch.setattr(session.onnxruntime, "preload_dlls", lambda: print("Failed to load"), raising=False)


@pytest.mark.parametrize(
    ("cuda_version", "tegra", "packages", "remedy"),
    [
        (13, None, [], "Run: pip install '.[onnx-gpu]'" if sys.version_info >= (3, 11) else "'.[onnx-gpu-cu12]'"),
        (12, None, ["torch"], "without the train extra, run: pip install '.[onnx-gpu-cu12]'"),
        (12, JETPACK_6, [], "usct-edge export tensorrt"),
        (13, JETPACK_7, [], "usct-edge export tensorrt"),
    ],
)
def test_onnx_runtime_with_no_cudnn(cli, machine, monkeypatch, cuda_version, tegra, packages, remedy):
    machine(cuda_version, tegra, packages)
    with_no_cudnn(monkeypatch)
    message = refusal(cli, "bench", "--engine", "a2a", "--device", "cuda")
    assert "libcudnn.so.9" in message and remedy in message


def test_with_json_nothing_that_a_library_prints_reaches_standard_output(cli, monkeypatch):
    monkeypatch.setattr(gpu, "find_gpu", lambda: print("a library's own chatter"))
    result = cli("bench", "--engine", "a2a", "--frames", 1, "--json")
    assert json.loads(result.stdout)["frames"] == 1 and "chatter" in result.stderr


def test_onnx_runtime_is_tried_elsewhere_first_on_an_arm_board_with_cores_offline(monkeypatch, tmp_path):
    (tmp_path / "offline").write_text("4-7\n")
    monkeypatch.setattr(onnx_package, "OFFLINE_CORES", tmp_path / "offline")
    monkeypatch.setattr(onnx_package.platform, "machine", lambda: "aarch64")
    assert onnx_package.import_onnxruntime.__wrapped__() is session.onnxruntime
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsctError, match=r"cores 4-7 are offline.*nvpmodel"):
        onnx_package.import_onnxruntime.__wrapped__()
