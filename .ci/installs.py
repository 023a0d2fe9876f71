"""Hold the installs in docs/install.md to what they promise. Run it with the development environment's Python.

resolve            each documented command has a solution on its own platform, with one CUDA throughout
jetpack6 FOLDER    replay JetPack 6's steps into FOLDER, with that release's pip and setuptools
lowest             export both models with the lowest versions that pyproject.toml allows
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs/install.md").read_text(encoding="utf-8")
UV = sys.executable, "-m", "uv"
WORKSTATION = [(python, "x86_64-manylinux_2_35") for python in ("3.10", "3.13")] + [("3.12", "x86_64-pc-windows-msvc")]
# extra: (its platforms, what the solution must hold, what it must not)
INSTALLS = {
    "tensorrt-cu12": (WORKSTATION, r"tensorrt-cu12-libs==", r"cu13|cuda-bindings==13"),
    "tensorrt": (WORKSTATION, r"tensorrt-cu13-libs==", r"cu12|cuda-bindings==12"),
    "tensorrt-rtx": (WORKSTATION, r"tensorrt-rtx-cu13-libs==", r"cu12"),
    "onnx-gpu": (WORKSTATION, r"nvidia-cudnn-cu1[23]==", r"(?s)cudnn-cu12.*cudnn-cu13"),
    "onnx-gpu-cu12": (WORKSTATION, r"nvidia-cudnn-cu12==", r"cu13"),
    "jetpack6": ([("3.10", "aarch64-manylinux_2_35")], r"(?s)cuda-bindings==12.*numpy==1\.26", r"tensorrt|-gpu"),
    "jetpack7": ([("3.12", "aarch64-manylinux_2_39")], r"cuda-bindings==13", r"tensorrt|-gpu"),
}
UBUNTU_22_04 = "pip==22.0.2", "setuptools==59.6.0"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, **options)


def resolve():
    documented = set(re.findall(r"^\|.*`pip install '\.\[([\w-]+)\]'`", PAGE, re.MULTILINE))
    assert documented == INSTALLS.keys(), documented ^ INSTALLS.keys()
    cases = [(extra, *platform) for extra, (platforms, *_) in INSTALLS.items() for platform in platforms]
    with ThreadPoolExecutor(len(cases)) as pool:  # Most of the time goes in waiting for the package index.
        list(pool.map(resolve_one, *zip(*cases, strict=True)))


def resolve_one(extra, python, platform):
    _, wanted, unwanted = INSTALLS[extra]
    where = "--python-version", python, "--python-platform", platform
    options = "--quiet", "--no-header", "--no-annotate", "--extra", extra, "--extra", "viewers"
    pins = run(*UV, "pip", "compile", "pyproject.toml", *where, *options, cwd=ROOT, stdout=subprocess.PIPE).stdout
    assert re.search(wanted, pins) and not re.search(unwanted, pins), f"{extra} on {platform}:\n{pins}"
    assert len(re.findall(r"^onnxruntime", pins, re.MULTILINE)) == 1, pins
    print(f"{extra} resolves for Python {python} on {platform}.\n", end="")


def copy_of_the_source(folder):
    names = run("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT, stdout=subprocess.PIPE).stdout.split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def system_python(folder):
    """Return a Python 3.10 whose system packages are Ubuntu 22.04's pip and setuptools."""
    script = "import os, sys; print(os.path.realpath(sys.executable), os.path.dirname(os.__file__), sep='\\n')"
    found = run("python3.10", "-c", script, env=os.environ | {"PYENV_VERSION": "3.10"}, stdout=subprocess.PIPE)
    executable, library = map(Path, found.stdout.splitlines())
    for part in ("bin", "lib/python3.10/site-packages"):
        (folder / part).mkdir(parents=True)
    for entry in library.iterdir():
        if entry.name != "site-packages":
            (folder / "lib/python3.10" / entry.name).symlink_to(entry)
    run(*UV, "pip", "install", "--quiet", "--target", folder / "lib/python3.10/site-packages", *UBUNTU_22_04)
    return shutil.copy(executable, folder / "bin/python3")


def jetpack6(target):
    """Only the processor differs from a board's, and the steps that need apt or TensorRT are left out."""
    system, target = Path(f"{target}-system").resolve(), Path(target).resolve()
    for folder in (system, target):
        shutil.rmtree(folder, ignore_errors=True)
    (steps,) = re.findall(r"## Jetson\n.*?```sh\n(.*?)```", PAGE, re.DOTALL)
    lines = (line.replace("/opt/usct-edge", str(target)) for line in steps.splitlines() if " apt " not in line)
    make_environment, upgrade_pip, install, doctor, *_ = (
        [word for word in shlex.split(line, comments=True) if word != "sudo"] for line in lines
    )
    run(system_python(system), *make_environment[1:])
    run(target / "bin/pip", "install", "-q", *UBUNTU_22_04)  # which Ubuntu's own venv would have put there
    with tempfile.TemporaryDirectory() as folder:
        source = copy_of_the_source(Path(folder, "source"))
        too_early = subprocess.run(install, cwd=source, capture_output=True, text=True)
        assert too_early.returncode and "pip install --upgrade pip" in too_early.stderr, too_early.stderr
        for step in (upgrade_pip, install):
            run(*step, "--quiet", cwd=source)
        shutil.rmtree(source)
        run(target / "bin/python", "-c", "import importlib.util as u; assert not u.find_spec('torch')")
        assert doctor[1:] == ["doctor", "--prove"], doctor
        run(*doctor[:2], cwd=folder)
        run(doctor[0], "demo", cwd=folder)


def lowest():
    with tempfile.TemporaryDirectory() as folder:
        source, environment = copy_of_the_source(Path(folder, "source")), Path(folder, "environment")
        run("python3.10", "-m", "venv", "--without-pip", environment, env=os.environ | {"PYENV_VERSION": "3.10"})
        options = "--quiet", "--python", environment / "bin/python", "--resolution", "lowest-direct"
        run(*UV, "pip", "install", *options, "--requirements", "pyproject.toml", "--extra", "train", ".", cwd=source)
        for model in ("mux", "a2a"):
            run(
                environment / "bin/usct-edge",
                "export",
                "onnx",
                model,
                "--retrace",
                "--output",
                f"{folder}/{model}.onnx",
            )


if __name__ == "__main__":
    {"resolve": resolve, "jetpack6": jetpack6, "lowest": lowest}[sys.argv[1]](*sys.argv[2:])
