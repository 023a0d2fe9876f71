"""The test-time trainer against a real service."""

import json
import re
import subprocess
from itertools import count, islice
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from tests.support.iq_scenes import error_db, scene
from tests.support.service import COMMAND, Service, eventually, made_update
from usct_edge.runtime import Client, load
from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.probes.probe import WeightStatus
from usct_edge.runtime.probes.roster import Roster
from usct_edge.runtime.service.client import Unreachable
from usct_edge.training.a2a.fitting import adapter as adapting
from usct_edge.training.a2a.models.checkpoint import starting_weights
from usct_edge.training.a2a.models.edge import ADAPTABLE
from usct_edge.training.registry import load_checkpoint


def adapter(service, checkpoint=None):
    return adapting.Adapter(
        service.client, checkpoint or load_checkpoint(model_path("a2a", ".pt")), torch.device("cpu"), 0
    )


@pytest.mark.parametrize("denoiser_checkpoint", ["edge"], indirect=True)
def test_the_adaptable_weights_are_all_that_a_fit_changes(denoiser_checkpoint):
    fitted, network = load_checkpoint(denoiser_checkpoint).network.frozen(), starting_weights()
    assert not torch.equal(fitted.kernels[1], network.frozen().kernels[1])
    network.thaw({name: fitted.get_parameter(name) for name in ADAPTABLE})
    torch.testing.assert_close(network.frozen().state_dict(), fitted.state_dict(), rtol=0, atol=0)


def test_a_new_probe_improves_on_frames_that_the_trainer_never_saw(tmp_path):
    unseen, clean = scene(seed=9)
    with Service(tmp_path, "a2a") as service:
        rounds = adapter(service).rounds(rest_s=1000)
        assert "none is named" in next(rounds).message
        before, _ = service.client(unseen)
        service.client(scene()[0], "P", (0.1, 0.3))
        assert (done := next(rounds)).outcome == "accepted"
        np.testing.assert_array_equal(service.client(unseen, "P", (0.2, 0.3))[0], before)
        after, line = service.client(unseen, "P", (0.1, 0.3))
        assert line["weights"] == done.weights and error_db(after, clean) < error_db(before, clean) - 2

        service.client(scene()[0] - scene()[1], "noise alone")
        assert next(rounds).outcome == "kept" and service.client.status()["weights"]["built_in"]
        service.client(unseen, "P", (0.1, 0.3)), service.client.roll_back()
        assert "held" in next(rounds).message
        other = load_checkpoint(model_path("a2a", ".pt"))
        other.network.anatomy.narrow.bias.data += 1
        with pytest.raises(UsctError, match="another network"):
            next(adapter(service, other).rounds(0))
    assert next(rounds).outcome == "unreachable"


def test_two_probes_in_turn_each_get_their_rest(monkeypatch):
    def status(looks=count()):  # noqa: B008
        look = next(looks)
        if look == 10:
            raise Unreachable("The service has stopped.")
        weights = WeightStatus("AB"[look % 2], "w", False, None, False, None, [], look, trainer.base_sha256)
        return {"run": "r", "weights": msgspec.to_builtins(weights)}

    trainer = adapter(SimpleNamespace(client=SimpleNamespace(status=status)))
    monkeypatch.setattr(adapting, "LOOK_EVERY_S", 0)
    monkeypatch.setattr(trainer, "_round", lambda current: adapting.Round("accepted", "", current.probe))
    assert [done.probe for done in islice(trainer.rounds(rest_s=1e9), 3)] == ["A", "B", None]


def test_a_reduced_engine_takes_updates_too(reduced, tmp_path):
    path, report = reduced("a2a", "fp16")
    assert [layer["precision"] for layer in report["layers"] if layer["reason"] == "takes updates"] == ["fp32"] * 3
    with Service(tmp_path, path, "--probe", "P") as service:
        before, line = service.client(frame := scene()[0])
        service.client.offer(made_update(0, "P", line["weights"]))
        assert abs(service.client(frame)[0] - before).max() > 0.02
        assert (
            Roster(model_of(load("a2a", "cpu")), tmp_path / "store", "P").last_used.status().active == service.active()
        )


def test_the_live_demo_shows_an_element_failing_and_the_denoiser_adapting(tmp_path):
    with subprocess.Popen([*COMMAND, "demo", "--live"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            maps, denoiser = (Client(re.search(r"http\S+", demo.stdout.readline())[0]) for _ in range(2))
            eventually(lambda: (maps.status()["latest"] or {}).get("health", {}).get("failed_transmitters"))
            eventually(lambda: not denoiser.status()["weights"]["built_in"])
        finally:
            demo.terminate()
            demo.communicate()
    lines = list(map(json.loads, (tmp_path / "demo-output/mux/frames.jsonl").read_text().splitlines()))
    assert demo.returncode == 0 and lines[0]["health"]["verdict"] == "ok"


@pytest.mark.gpu
def test_a_fit_on_a_gpu_is_reproduced_by_the_service(needs, tmp_path):
    needs(torch.cuda.is_available(), "PyTorch sees no GPU")
    frame, clean = scene()
    with Service(tmp_path, "a2a", "--probe", "P") as service:
        service.client(frame)
        assert subprocess.run([*COMMAND, "adapt", "--url", service.url, "--device", "cuda", "--once"]).returncode == 0
        assert error_db(service.client(frame)[0], clean) < error_db(load("a2a", "cpu")(frame).iq, clean) - 2
