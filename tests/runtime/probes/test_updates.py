"""Updates: their checks, the swap, the store and rolling back. None of it has PyTorch."""

import gc
import json
import sqlite3
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.runtime.kills import kill_services
from tests.support import doubles
from tests.support.iq_scenes import scene
from tests.support.service import Service, made_update, spoiled_updates, variant
from usct_edge.runtime import load
from usct_edge.runtime.core.errors import CheckError, UsctError
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.core.manifest import sha256
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.engines.outcome import Ticket
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.probes import database, store, weights
from usct_edge.runtime.probes.acquisition import acquisition_of
from usct_edge.runtime.probes.roster import MAX_PROBES, Roster
from usct_edge.runtime.probes.update import UpdateError, unsealed

FRAME = scene(shape=(72, 80))[0]
PROBE = "../P4'; <2>"
NUMBERS = count()
FINE, COARSE = (Grid.even(FRAME.shape[1:], (step, 0.3)) for step in (0.1, 0.2))
SECTOR = Grid(FINE.rows_m, FINE.columns, (0.0, 0.0))


def expected(number):
    return variant(number)[1](FRAME[..., None].view(np.float32))["denoised"].view(np.complex64)[..., 0]


def roster_of(engine, folder, probe=PROBE):
    return Roster(model_of(engine), folder, probe)


def served(roster, probe=PROBE, grid=None, **facts):
    frame = Frame("test", 0, FRAME, grid, probe, **facts)
    return roster.in_use(probe, grid).serve(frame, Ticket(uuid.uuid4(), next(NUMBERS), "model"))


def offer(roster, number, probe=PROBE, grid=None):
    roster.offer(made_update(number, probe, served(roster, probe, grid).weights, acquisition=acquisition_of(grid)))


def like(engine, digest, number=None):
    """Return the engine of another file with the same weights or, with a `number`, of a later fit."""
    manifest = engine.manifest
    if number is not None:
        update = unsealed(made_update(number, PROBE, ""))[1]
        provenance = {"held_out_gain_db": 1.0}
        manifest = replace(manifest, adaptable=update.adaptable, self_test=update.answer, provenance=provenance)
    backend = engine.backend.updated(manifest)
    backend.digest = digest
    return engine.with_backend(backend)


def store_of_format_1(folder, parent, numbers):
    """Write a store as release 0.3.0 did, in which the probe is held and its last update is rolled back."""
    with closing(sqlite3.connect(folder / "probes.sqlite")) as connection, connection:
        database.MIGRATIONS[0](connection)
        connection.execute("PRAGMA user_version = 1")
        connection.execute("INSERT INTO holds VALUES (?)", (PROBE,))
        for number in numbers:
            update = json.loads(made_update(number, PROBE, parent))["update"]
            del update["acquisition"], update["acquisition_since"]
            parent = sha256(body := json.dumps(update).encode())
            content = b'{"format_version":1,"sha256":"%s","update":%s}' % (parent.encode(), body)
            row = PROBE, update["base_sha256"], parent, "2026-01-01T00:00:00+00:00", number == numbers[-1], content
            connection.execute("INSERT INTO updates VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)


def assert_serves(roster, number, probe=PROBE, grid=None):
    wanted = roster.model.engine(FRAME).iq if number is None else expected(number)
    np.testing.assert_allclose(served(roster, probe, grid).result.iq, wanted, atol=1e-4)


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
    assert {path.name.partition("-")[0] for path in tmp_path.iterdir()} == {"probes.sqlite"}


def test_an_acquisition_is_the_spacing_whatever_the_size_origin_or_precision():
    axis = np.arange(300) * 0.1925e-3
    grids = [
        Grid.of((start + axis[:size]).astype(kind), axis[::-1])
        for start, size, kind in ((0, 300, "f8"), (0.01, 200, "f4"), (0.03, 99, "f4"))
    ]
    assert set(map(acquisition_of, grids)) == {"0.193 x -0.193 mm"}
    texts = list(map(acquisition_of, (FINE, SECTOR, None, Grid.even((1, 2), (1, 1)))))
    assert texts == ["0.1 x 0.3 mm", "0.1 mm x 0.0172 degrees", "unknown spacing", "0 x 1 mm"]


def test_weights_serve_only_the_spacing_that_they_were_fitted_at(denoiser, tmp_path, caplog):
    offer(roster := roster_of(denoiser, tmp_path), 0, grid=FINE)
    for grid in (COARSE, SECTOR, None):
        assert_serves(roster, None, grid=grid)
    assert "own weights at 0.2 x 0.3 mm. Its stored weights are for 0.1 x 0.3 mm" in caplog.text
    offer(roster, 1, grid=COARSE)
    for each in (roster, roster_of(denoiser, tmp_path)):
        for number, grid in ((0, FINE), (1, COARSE), (None, None)):
            assert_serves(each, number, grid=grid)
    roster_of(denoiser, tmp_path).named(PROBE).weights.roll_back()  # With no frame yet, it takes the newest update.
    assert_serves(roster, None, grid=COARSE)
    assert_serves(roster, 0, grid=FINE)


def test_an_update_is_refused_if_the_spacing_changed_and_came_back_during_its_fit(denoiser, tmp_path):
    served(roster := roster_of(denoiser, tmp_path), grid=FINE)
    began = roster.last_used.status()
    served(roster, grid=COARSE), served(roster, grid=FINE)
    facts = {"acquisition": began.acquisition, "acquisition_since": began.acquisition_since}
    with pytest.raises(UpdateError, match="changed during the fit"):
        roster.offer(made_update(0, PROBE, began.active, **facts))


def test_a_queued_frame_keeps_its_weights_and_the_engine_s_thread_loads_none(denoiser, tmp_path, monkeypatch):
    offer(roster_of(denoiser, tmp_path), 0, grid=FINE)
    probe = (roster := roster_of(denoiser, tmp_path, None)).in_use(PROBE, FINE)
    for step in range(1, 2 * weights.MAX_ACQUISITIONS):
        roster.in_use(PROBE, Grid.even((2, 2), (step, step)))
    monkeypatch.delattr(database.Database, "_connection")
    result = probe.serve(Frame("test", 0, FRAME, FINE), Ticket(uuid.uuid4(), 0, "model")).result
    np.testing.assert_allclose(result.iq, expected(0), atol=1e-4)


def test_weights_serve_every_file_of_the_fit_that_they_improved_and_no_newer_fit(denoiser, tmp_path):
    offer(roster_of(denoiser, tmp_path), 0)
    assert_serves(roster_of(like(denoiser, "another file"), tmp_path), 0)
    assert_serves(newer := roster_of(like(denoiser, "a newer fit", 1), tmp_path), 1)
    with pytest.raises(UsctError, match="another fit"):
        newer.require_stored(PROBE)
    offer(newer, 2)
    assert_serves(newer, 2)
    assert_serves(roster_of(denoiser, tmp_path), 0)


@pytest.mark.parametrize(("first", "other"), [(None, FINE), (FINE, COARSE)])
def test_a_store_of_format_1_opens_whole_and_serves_the_first_spacing_alone(denoiser, tmp_path, first, other):
    store_of_format_1(tmp_path, "its file", [0, 1, 2])
    for engine in (denoiser, like(denoiser, "its file", 3)):
        assert_serves(roster := roster_of(engine, tmp_path), 1, grid=first)
        status = roster.last_used.status()
        assert status.held and [entry.rolled_back for entry in status.history] == [True, False, False]
        assert_serves(roster_of(engine, tmp_path), None, grid=other)
    assert_serves(roster_of(like(denoiser, "a newer fit", 4), tmp_path), 4, grid=first)


KILLED_MIGRATION = """
import os, pathlib, sys
from usct_edge.runtime.probes import database
def killed(connection):
    connection.execute("UPDATE updates SET content = zeroblob(1e6)")  # This is too much for SQLite's cache.
    os._exit(9)
database.MIGRATIONS += (killed,)
database.Database(pathlib.Path(sys.argv[1])).revision()
"""


def test_a_killed_migration_changes_nothing_and_several_services_may_migrate_at_once(denoiser, tmp_path):
    store_of_format_1(tmp_path, "its file", [0, 1, 2])
    path = tmp_path / "probes.sqlite"
    assert subprocess.run([sys.executable, "-c", KILLED_MIGRATION, path]).returncode == 9
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
        connection.execute("PRAGMA journal_mode = DELETE")
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: database.Database(path).revision(), range(4)))) == 1
    assert_serves(roster_of(denoiser, tmp_path), 1)


def test_a_roll_back_and_its_hold_reach_another_service_by_its_next_frame(denoiser, tmp_path):
    one, other = roster_of(denoiser, tmp_path), roster_of(denoiser, tmp_path)
    offer(one, 0), offer(other, 1)
    assert_serves(one, 1)
    one.named(PROBE).weights.roll_back()
    with closing(sqlite3.connect(tmp_path / "probes.sqlite")) as writer:
        writer.execute("BEGIN EXCLUSIVE")  # A third service is in the middle of a write.
        assert_serves(other, 0)
    assert other.last_used.status().held
    with pytest.raises(UpdateError, match="held"):
        offer(other, 2)
    other.named(PROBE).weights.resume()
    offer(one, 2)
    assert_serves(other, 2)


@pytest.mark.parametrize(("is_resumed", "words"), [(False, "held"), (True, "no longer active")])
def test_no_update_is_stored_past_a_roll_back_that_came_during_its_checks(
    denoiser, tmp_path, monkeypatch, is_resumed, words
):
    def roll_back_elsewhere(*_):
        one.named(PROBE).weights.roll_back()
        if is_resumed:
            one.named(PROBE).weights.resume()

    offer(one := roster_of(denoiser, tmp_path), 0)
    monkeypatch.setattr((other := roster_of(denoiser, tmp_path)).model, "harm_of_update", roll_back_elsewhere)
    with pytest.raises(UpdateError, match=words):
        offer(other, 1)
    assert_serves(other, None)
    assert len(other.last_used.status().history) == 1


def test_a_store_that_is_deleted_under_a_service_is_made_again(denoiser, tmp_path):
    offer(roster := roster_of(denoiser, tmp_path), 0)
    for path in list(tmp_path.iterdir()):
        path.unlink()
    assert_serves(roster, None)
    offer(roster, 1)
    assert_serves(roster_of(denoiser, tmp_path), 1)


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
    offer(roster_of(denoiser, tmp_path), 0)
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path, **how: connect(f"file:{path}?mode=ro", uri=True, **how))
    roster = roster_of(denoiser, tmp_path)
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
    monkeypatch.undo()
    with pytest.raises(store.StoreError):  # This closes the last read-only connection.
        roster.named(PROBE).weights.resume()
    roster.named(PROBE).weights.resume()
    assert_serves(roster_of(denoiser, tmp_path), None)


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
    with closing(sqlite3.connect(tmp_path / "probes.sqlite")) as connection, connection:
        connection.execute("UPDATE updates SET content = substr(content, 1, 999) WHERE number = 2")
    assert_serves(roster := roster_of(denoiser, tmp_path), 0)
    assert "passed over" in roster.named(PROBE).status().fault and "passed over" in caplog.text
    (tmp_path := tmp_path / "another").mkdir()
    (tmp_path / "probes.sqlite").write_text("not a database" * 99)
    assert_serves(roster := roster_of(denoiser, tmp_path), None)
    assert "move it away" in roster.named(PROBE).status().fault and "move it away" in caplog.text
    with pytest.raises(UsctError, match="move it away"):
        roster.require_stored(PROBE)
    assert (tmp_path / "probes.sqlite").read_text() == "not a database" * 99


@pytest.mark.parametrize("binding", ["cuda-bindings", "pycuda"])
def test_a_plan_takes_updates_with_no_new_build_and_leaks_nothing(cli, denoiser, monkeypatch, tmp_path, binding):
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
        assert_serves(roster_of(denoiser, tmp_path), 1)  # The plan and its ONNX file share their updates.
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
