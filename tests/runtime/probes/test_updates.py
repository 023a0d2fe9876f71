"""Updates: their checks, the swap, the store and rolling back. None of it has PyTorch."""

import gc
import json
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from benchmarks.runtime.kills import kill_services
from tests.support import doubles
from tests.support.iq_scenes import scene
from tests.support.service import Service, made_update, spoiled_updates, variant
from usct_edge.runtime import load
from usct_edge.runtime.core.errors import CheckError, UsctError
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.engines.outcome import Ticket
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.probes import store
from usct_edge.runtime.probes.roster import MAX_PROBES, Roster
from usct_edge.runtime.probes.update import UpdateError

FRAME = scene(shape=(72, 80))[0]
PROBE = "../P4'; <2>"


def expected(number):
    return variant(number)[1](FRAME[..., None].view(np.float32))["denoised"].view(np.complex64)[..., 0]


def roster_of(engine, folder, probe=PROBE):
    return Roster(model_of(engine), folder, probe)


def served(roster, probe=PROBE, **facts):
    return roster.in_use(probe).serve(Frame("test", 0, FRAME, probe=probe, **facts), Ticket(uuid.uuid4(), 0, "model"))


def offer(roster, number, probe=PROBE):
    roster.offer(made_update(number, probe, served(roster, probe).weights))


def assert_serves(roster, number, probe=PROBE):
    wanted = roster.model.engine(FRAME).iq if number is None else expected(number)
    np.testing.assert_allclose(served(roster, probe).result.iq, wanted, atol=1e-4)


@pytest.fixture(scope="module")
def denoiser():
    with load("a2a", "cpu") as engine:
        assert abs(engine(FRAME).iq - expected(0)).max() > 0.02 < abs(expected(0) - expected(1)).max()
        yield engine


def test_no_bad_update_reaches_the_picture_or_the_store(denoiser, tmp_path):
    offer(roster := roster_of(denoiser, tmp_path), 5)
    for content, words in spoiled_updates(PROBE, served(roster).weights).values():
        with pytest.raises(UpdateError, match=words):
            roster.offer(content)
    for each in (roster, roster_of(denoiser, tmp_path)):
        assert_serves(each, 5)
        assert len(each.named(PROBE).status().history) == 1


def test_each_probe_gets_its_own_weights_back_after_others_and_after_a_restart(denoiser, tmp_path):
    roster = roster_of(denoiser, tmp_path, None)
    for number in range(6):  # more than stay in memory
        offer(roster, number, f"probe {number}")
    for each in (roster, roster_of(denoiser, tmp_path, None)):
        for number in range(6):
            assert_serves(each, number, f"probe {number}")
        assert_serves(each, None, "a new one")
        assert_serves(each, None, None)
    assert [path.name for path in tmp_path.iterdir()] == ["probes.sqlite"]


def test_rolling_back_steps_through_a_bounded_history_and_holds_off_the_trainer(denoiser, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_KEPT", 3)
    roster = roster_of(denoiser, tmp_path)
    for number in range(5):
        offer(roster, number)
    for number in (3, 2, None):
        roster.named(PROBE).weights.roll_back()
        assert_serves(roster, number)
        assert_serves(roster := roster_of(denoiser, tmp_path), number)
        with pytest.raises(UpdateError, match="held"):
            offer(roster, 7)
    with pytest.raises(UpdateError, match="none before"):
        roster.named(PROBE).weights.roll_back()
    roster.named(PROBE).weights.resume()
    offer(roster, 7)
    assert_serves(roster_of(denoiser, tmp_path), 7)


def test_a_store_that_cannot_be_written_takes_no_update_but_still_rolls_back(denoiser, tmp_path, monkeypatch):
    offer(roster := roster_of(denoiser, tmp_path), 0)
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path: connect(f"file:{path}?mode=ro", uri=True))
    with pytest.raises(store.StoreError):
        offer(roster, 1)
    assert_serves(roster, 0)
    with pytest.raises(store.StoreError, match="in force"):
        roster.named(PROBE).weights.roll_back()
    assert_serves(roster, None)
    for number in range(2 * MAX_PROBES):  # The store still has the bad weights, so the probe must stay in memory.
        served(roster, f"other {number}")
    assert_serves(roster, None)
    assert roster.named(PROBE).status().held


def test_an_update_that_waits_for_the_disk_holds_up_no_other_probe(denoiser, tmp_path, monkeypatch):
    roster, writing, written, add = roster_of(denoiser, tmp_path), threading.Event(), threading.Event(), store.Store.add
    monkeypatch.setattr(store.Store, "add", lambda *arguments: (writing.set(), written.wait(), add(*arguments)))
    with ThreadPoolExecutor() as pool:
        offering = pool.submit(offer, roster, 0)
        try:
            assert writing.wait(300)
            for probe in ("not in memory", PROBE):
                pool.submit(assert_serves, roster, None, probe).result(300)
        finally:
            written.set()
        offering.result()
    assert_serves(roster, 0)


def test_a_probe_whose_last_frame_is_a_day_old_is_not_in_use(denoiser, tmp_path):
    roster = roster_of(denoiser, tmp_path)
    old = served(roster, arrived=time.monotonic() - 86_400)
    assert roster.last_used.recent() == [] and roster.last_used.status().newest_frame is None
    with pytest.raises(UpdateError, match="not in use"):
        roster.offer(made_update(0, PROBE, old.weights))


def test_damaged_stored_weights_are_passed_over_aloud(denoiser, tmp_path, caplog):
    offer(roster := roster_of(denoiser, tmp_path), 0)
    offer(roster, 1)
    with closing(sqlite3.connect(tmp_path / "probes.sqlite")) as database, database:
        database.execute("UPDATE updates SET content = substr(content, 1, 999) WHERE number = 2")
    assert_serves(roster := roster_of(denoiser, tmp_path), 0)
    assert "passed over" in roster.named(PROBE).status().fault and "passed over" in caplog.text
    (tmp_path / "probes.sqlite").write_text("not a database" * 99)
    assert_serves(roster := roster_of(denoiser, tmp_path), None)
    assert "move it away" in roster.named(PROBE).status().fault and "move it away" in caplog.text
    with pytest.raises(UsctError, match="move it away"):
        roster.require_stored(PROBE)
    assert (tmp_path / "probes.sqlite").read_text() == "not a database" * 99


@pytest.mark.parametrize("binding", ["cuda-bindings", "pycuda"])
def test_a_plan_takes_updates_with_no_new_build_and_leaks_nothing(cli, monkeypatch, tmp_path, binding):
    device = doubles.install(monkeypatch)
    build = "export", "tensorrt", "a2a", "--largest", "4,128,128", "--output"
    cli(*build, tmp_path / "a.plan"), cli(*build, tmp_path / "fixed.plan", "--fixed-weights")
    monkeypatch.delattr(doubles.tensorrt, "Builder")
    with load(tmp_path / "a.plan", binding=binding) as engine, load(tmp_path / "fixed.plan", binding=binding) as fixed:
        roster = roster_of(engine, tmp_path)
        for number in range(3):
            offer(roster, number)
            assert_serves(roster, number)
        roster.named(PROBE).weights.roll_back()
        assert_serves(roster, 1)
        np.testing.assert_allclose(engine(FRAME).iq, fixed(FRAME).iq, atol=1e-4)
        with pytest.raises(UpdateError, match="--fixed-weights"):
            offer(roster_of(fixed, tmp_path), 0)
    del roster
    gc.collect()
    assert device.leaks == []


def test_under_load_every_result_is_wholly_that_of_the_weights_it_names(tmp_path, cli):
    done = threading.Event()

    def load_it():
        return [service.client(FRAME) for _ in iter(done.is_set, True)]

    with Service(tmp_path, "a2a", "--probe", PROBE) as service, ThreadPoolExecutor() as pool:
        first, line = service.client(FRAME)
        known, loading = {line["weights"]: first}, pool.submit(load_it)
        try:
            for number in range(8):
                known[service.client.offer(made_update(number, PROBE, service.active()))["active"]] = expected(number)
            with pytest.raises(CheckError, match="not an update"):
                service.client.offer(b"{}")
        finally:
            done.set()
        for iq, line in loading.result():
            np.testing.assert_allclose(iq, known[line["weights"]], atol=1e-4)
        assert len({line["weights"] for _, line in loading.result()}) > 2
        facts = json.loads(cli("rollback", "--url", service.url, "--json").stdout)
        assert (facts["active"], facts["held"]) == (list(known)[-2], True)
    with Service(tmp_path, "a2a", output="again") as service:
        np.testing.assert_allclose(service.client(FRAME, probe=PROBE)[0], expected(6), atol=1e-4)
        assert "takes updates again" in cli("rollback", "--url", service.url, "--resume").output
        assert "none before" in cli("rollback", "--url", service.url, "--probe", "other", status=1).output
    assert "No usct-edge service" in cli("rollback", "--url", service.url, status=2).output


def test_a_recording_uses_stored_weights_only_when_told_to(denoiser, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "default_folder", lambda: tmp_path / "store")
    offer(roster_of(denoiser, tmp_path / "store"), 0)
    np.save(tmp_path / "scan.npy", FRAME)
    run = "run", "--engine", "a2a", "--input", tmp_path / "scan.npy", "--probe", PROBE, "--output"
    cli(*run, tmp_path / "a"), cli(*run, tmp_path / "b", "--store", tmp_path / "store")
    assert "no weights for the probe" in cli(*run, tmp_path / "c", "--store", tmp_path / "typo", status=2).output
    np.testing.assert_allclose(np.load(tmp_path / "a/scan_000000.npy"), denoiser(FRAME).iq, atol=1e-4)
    np.testing.assert_allclose(np.load(tmp_path / "b/scan_000000.npy"), expected(0), atol=1e-4)


def test_a_killed_service_comes_back_on_the_last_weights_that_it_acknowledged(denoiser, tmp_path):
    assert kill_services(tmp_path, 3, denoiser, np.random.default_rng(0))["files"] > 6
