"""Holds the TensorRT double, and so every call that our code makes of it, to NVIDIA's real bindings."""

import enum
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.doubles import tensorrt as double

# The bindings import over libraries that hold nothing but these entry points.
ENTRY_POINTS = """
createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL createNvOnnxParser_INTERNAL
createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion getPluginRegistry
initLibNvInferPlugins
"""
DESCRIBE = """
import ctypes, json, sys
for library in sys.argv[2:]:
    ctypes.CDLL(library)
sys.path.insert(0, sys.argv[1])
import tensorrt_bindings as trt

def members(kind):
    return {name: str(getattr(kind, name).__doc__) for name in dir(kind)}

kinds = {name: kind for name, kind in vars(trt).items() if isinstance(kind, type)}
print(json.dumps({name: members(kind) for name, kind in (kinds | {"Severity": trt.ILogger.Severity}).items()}))
"""


@pytest.fixture(params=[10, 11])
def real(request, tmp_path):
    folder = Path(sys.prefix) / "tensorrt" / str(request.param)
    if not (folder / "tensorrt_bindings").exists():
        pytest.skip(f"the TensorRT {request.param} bindings are not installed; `make test` installs them on Linux")
    libraries = [tmp_path / f"lib{name}.so.{request.param}" for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser")]
    (tmp_path / "stub.c").write_text("".join(f"long {name}() {{ return 0; }}" for name in ENTRY_POINTS.split()))
    for library in libraries:
        subprocess.run(["cc", "-shared", tmp_path / "stub.c", f"-Wl,-soname,{library.name}", "-o", library], check=True)
    return json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE, folder, *libraries]))


def test_every_name_and_parameter_of_the_double_is_real(real):
    kinds = {name: kind for name, kind in vars(double).items() if isinstance(kind, type) and not name.startswith("_")}
    compared = 0
    for name, kind in (kinds | {"Severity": double.ILogger.Severity}).items():
        members = kind.__members__ if issubclass(kind, enum.Enum) else vars(kind)
        for member, value in members.items():
            if member.startswith("_") and member != "__init__":
                continue
            assert member in real[name], f"{name}.{member}"
            if inspect.isfunction(value):
                ours = list(inspect.signature(value).parameters)
                assert ours in accepted(member, real[name][member]), f"{name}.{member}: {real[name][member][:300]}"
                compared += 1
    assert compared >= 24


def accepted(name, documentation):
    """Each list of parameters that an overload takes, with or without those that have defaults."""
    for signature in re.findall(rf"{name}\((.*)\) ->", documentation):
        parameters = re.findall(r"(?:^|, )(\w+): (.*?)(?=, \w+: |$)", signature)
        required = sum(" = " not in rest for _, rest in parameters)
        yield from ([parameter for parameter, _ in parameters[:n]] for n in range(required, len(parameters) + 1))
