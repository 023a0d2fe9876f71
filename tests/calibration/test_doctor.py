"""`doctor --prove`, on ONNX Runtime and on the double. It must be able to fail."""

import json
import sys
from functools import cache

import pytest

from tests.support import doubles
from usct_edge.calibration import proof
from usct_edge.runtime.backends.loaded_plan import LoadedPlan
from usct_edge.runtime.core.gpu import find_gpu

pytestmark = pytest.mark.xdist_group("doctor")
calibrated_once = cache(proof.reduced_model)


@pytest.fixture
def prove(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(proof, "reduced_model", calibrated_once)
    monkeypatch.setattr(proof, "TIMED_FRAMES", 1)
    monkeypatch.setattr("usct_edge.runtime.core.timing.WARM_UP", 0)
    monkeypatch.chdir(tmp_path)

    def run(status=0):
        printed = json.loads(cli("doctor", "--prove", "--json", status=status).stdout)
        assert json.loads((tmp_path / "doctor.json").read_text()) | {"report": "doctor.json"} == printed
        return printed["proof"]

    return run


def assert_every_step_passed(found):
    steps = {"mux": ["other frames"], "a2a": ["other shapes", "other weights"]}
    assert [(step["model"], step["precision"], step["name"], step["ok"]) for step in found["steps"]] == [
        (model, precision, name, True)
        for model, own in steps.items()
        for precision in ("fp32", "fp16", "int8")
        for name in ("build", "PyTorch's answer", *own, "speed")
    ]
    assert found["passed"] and found["finished"]


def test_with_no_gpu_onnx_runtime_stands_in_and_the_report_says_so(prove):
    found = prove()
    assert_every_step_passed(found)
    assert found["plans_ran"] == bool(find_gpu())


def test_plans_are_proved_with_no_pytorch(prove, monkeypatch):
    device = doubles.install(monkeypatch, integrated=True)
    for name in [name for name in sys.modules if name == "torch" or name.startswith("usct_edge.training")]:
        monkeypatch.setitem(sys.modules, name, None)
    found = prove()
    assert_every_step_passed(found)
    assert found["plans_ran"] and "Imaginary GPU" in found["steps"][1]["detail"] and device.leaks == []


def test_a_gpu_that_ignores_new_weights_fails_the_proof(prove, monkeypatch):
    doubles.install(monkeypatch)
    upload = LoadedPlan._upload
    monkeypatch.setattr(proof, "NAMES", ["a2a"])
    monkeypatch.setattr(LoadedPlan, "_upload", lambda self, weights: self.shape or upload(self, weights))
    failed = [step for step in prove(status=1)["steps"] if not step["ok"]]
    assert [step["name"] for step in failed] == ["other weights"] * 3 and "is allowed" in failed[0]["detail"]
