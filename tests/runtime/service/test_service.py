"""The HTTP service, as a process of its own."""

import http.client
import io
import json
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
import trustme
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.iq_scenes import scene
from tests.support.service import COMMAND, Service, eventually
from usct_edge.runtime import Client, FrameError, UsctError, load
from usct_edge.runtime.bundled import FOLDER
from usct_edge.runtime.readers import npy

FRAME = scene(shape=(48, 56))[0]
BODY = b"".join(npy.parts(FRAME))
TOKEN = "a-token-of-some-length"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service"), "a2a") as service:
        yield service
        assert "Traceback" not in service.errors.read_text()


def ask(service, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=30)) as connection:
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        answer = connection.getresponse()
        return answer.status, answer.read(), answer.headers


def begun(service, length=None):
    """A request that has only been started."""
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=30)
    connection.sendall(
        f"POST /frames HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(BODY)}\r\n\r\n".encode()
        + BODY[:1000]
    )
    return connection


def status_of(connection):
    with connection.makefile("rb") as answer:
        return int(answer.readline().split()[1])


@pytest.mark.xdist_group("the default port")
def test_typed_with_nothing_else_it_serves_the_manuals_client(tmp_path, monkeypatch, engine, sample):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runtime").symlink_to(FOLDER.parent)
    manual = (Path(__file__).parents[3] / "docs/service.md").read_text(encoding="utf-8")
    with subprocess.Popen([*COMMAND, "run", "--engine", "mux"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "http://127.0.0.1:8750 " in process.stdout.readline()
            for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
                exec(code, scope := {})
                assert len(code.split("\n")) - code.count("\n\n") <= 11
                np.testing.assert_allclose(scope["sos"], engine(sample[0]).sos, atol=0.01)
            second = subprocess.run([*COMMAND, "run", "--engine", "a2a"], capture_output=True, text=True)
            assert second.returncode == 2 and "another --port" in second.stderr
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0 and {path.name for path in tmp_path.glob("out*/[!.]*")} == {
        "frames.jsonl",
        "run.json",
    }
    assert len((tmp_path / "out/frames.jsonl").read_text().splitlines()) == 2


def test_a_frame_comes_back_in_the_form_asked_for(service):
    with load("a2a", "cpu") as engine:
        expected = engine(FRAME)
    iq, line = service.client(np.asfortranarray(FRAME).astype(">c16"), probe="é/../<b>")
    np.testing.assert_allclose(iq, expected.iq, atol=1e-5)
    assert (line["probe"], line["weights"]) == ("é/../<b>", engine.backend.digest)
    chunked = ask(service, "POST", "/frames?format=npz&pixel_mm=0.1,0.3", iter([BODY[:77], BODY[77:]]))[1]
    with np.load(io.BytesIO(chunked)) as arrays:
        np.testing.assert_allclose(arrays["bmode_db"], expected.bmode, atol=1e-3)
        np.testing.assert_allclose(np.diff(arrays["x_m"]), 0.3e-3)
    assert Image.open(io.BytesIO(ask(service, "POST", "/frames?format=png", BODY)[1])).width > 500
    assert json.loads(ask(service, "POST", "/frames?format=json", BODY)[1])["health"]["verdict"] == "ok"


def pickled():
    np.save(stream := io.BytesIO(), np.array([{}]))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("query", "body", "reason"),
    [
        ("", b"", ".npy form"),
        ("", BODY[:-1], "announces"),
        ("", BODY + BODY, "one whole frame"),
        ("", pickled(), "array of numbers"),
        ("", b"".join(npy.parts(FRAME * np.nan)), "NaN"),
        ("", b"".join(npy.parts(abs(FRAME))), "needs IQ"),
        ("?prob=x", BODY, "no parameter 'prob'"),
        ("?format=movie", BODY, "no format"),
        ("?probe=a%0Ab", BODY, "printable"),
        ("?pixel_mm=1", BODY, "not a pixel spacing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_gets_its_reason_and_a_line_in_the_log(service, query, body, reason):
    status, answer, _ = ask(service, "POST", f"/frames{query}", body)
    line = json.loads(answer)
    assert (status, line["status"]) == (422, "rejected") and reason in line["reason"]
    assert eventually(lambda: service.log()[line["frame"] :])[0]["reason"] == line["reason"]


def test_limits_are_refused_before_the_body_and_vanished_clients_are_logged(service):
    with begun(service, length=300_000_001) as connection:
        assert status_of(connection) == 413
    before = eventually(lambda: "limit is 300,000,000" in (log := service.log())[-1].get("reason", "") and len(log))
    with ExitStack() as stalled:
        for _ in range(8):
            stalled.enter_context(begun(service))
        assert service.client(FRAME)[1]["status"] == "ok"
    lines = eventually(lambda: len(log := service.log()[before:]) == 9 and log)
    assert [line["status"] for line in lines] == ["ok", *["rejected"] * 8] and "client left" in lines[1]["reason"]
    assert service.client(FRAME)[1]["status"] == "ok" and ask(service, "POST", "/updates", bytes(1_000_001))[0] == 413


def test_crowding_clients_are_all_answered_and_the_metrics_add_up(service):
    def outcome(recorded):
        try:
            return service.client(np.tile(FRAME, (2, 6, 6)) * (1 + np.arange(8)[:, None, None]), recorded=recorded)[1][
                "status"
            ]
        except FrameError as error:
            return "dropped" if "newer frame" in str(error) else str(error)

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(outcome, [True] * 18)) == {"ok"}
        with ThreadPoolExecutor(3) as three:
            assert {line["status"] for _, line in three.map(service.client, [FRAME[None]] * 90)} == {"ok"}
        assert {"ok"} <= set(pool.map(outcome, [False] * 18)) <= {"ok", "dropped"}
    taken = service.client.status()["frames"]["in"]
    eventually(lambda: len(service.log()) == taken)
    statuses = [line["status"] for line in service.log()]
    families = {
        family.name: family for family in text_string_to_metric_families(ask(service, "GET", "/metrics")[1].decode())
    }
    counts = {s.labels["outcome"]: s.value for s in families["usct_edge_frames"].samples if s.name.endswith("total")}
    assert counts == {name: statuses.count(name) for name in ("ok", "degraded", "rejected", "dropped")}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec_Fetch_Site": "same-origin"},
        {"Host": "127.0.0.1.rebound.example"},
    ],
)
def test_what_a_foreign_page_would_send_is_refused(service, headers):
    for method, path in (("GET", "/view"), ("GET", "/recent"), ("POST", "/rollback"), ("POST", "/frames")):
        status, _, answered = ask(service, method, path, **headers)
        assert status == 403 and "Access-Control-Allow-Origin" not in answered


def test_a_token_and_tls_guard_everything_but_the_page_and_readiness(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(signer := tmp_path / "signer.pem")
    (tmp_path / "token.txt").write_bytes(f"\ufeff{TOKEN} \r\n".encode())
    options = "--token-file", tmp_path / "token.txt", "--tls-cert", tmp_path / "server.pem"
    with Service(tmp_path, "a2a", *options, token=f"{TOKEN}\n", certificate=signer) as service:
        assert service.url.startswith("https") and service.client(FRAME)[1]["frame"] == 0
        for token in (None, TOKEN[:-1], TOKEN + "x"):
            stranger = Client(service.url, token, signer)
            for request in (
                stranger.status,
                stranger.roll_back,
                lambda c=stranger: c(FRAME),
                lambda c=stranger: c.recent("p"),
            ):
                with pytest.raises(UsctError, match="refused the token"):
                    request()
        assert Client(service.url, None, signer)._json("GET", "/ready") == {"ready": True}
        with pytest.raises(UsctError, match="not trusted"):
            Client(service.url, TOKEN).status()
        assert service.stop() == 0 and len(service.log()) == 1


def test_sigterm_finishes_a_frame_that_is_still_arriving(tmp_path):
    def refuses_others():
        with socket.socket() as other:
            return other.connect_ex(("127.0.0.1", service.port))

    with Service(tmp_path, "a2a", "--format", "npy") as service, begun(service) as connection:
        service.client.status()
        service.process.send_signal(signal.SIGTERM)
        eventually(refuses_others)
        connection.sendall(BODY[1000:])
        assert status_of(connection) == 200 and service.process.wait(30) == 0
    assert np.load(service.output / service.log()[0]["files"]["npy"]).shape == FRAME.shape


def test_the_report_keeps_probes_apart(tmp_path, cli, sample):
    damaged = sample[0].copy()
    damaged[:2, 3] = 0
    with Service(tmp_path, "mux") as service:
        service.client(sample[0], probe="good"), service.client(damaged, probe="bad")
        service.stop()
    assert "Pass --probe" in cli("report", service.output, status=2).output
    for probe, failed in (("good", []), ("bad", [3])):
        facts = json.loads(cli("report", service.output, "--probe", probe, "--json", "--overwrite").stdout)
        assert (facts["probe"], facts["transmitters"]["persistently failed"]) == (probe, failed)
