"""Stalled and idle clients. The service runs in this process, and its deadlines are on a clock that the tests move."""

import errno
import json
import socket
import ssl
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import trustme

from tests.support import service as support
from tests.support.iq_scenes import scene
from tests.support.service import Service, eventually, made_update
from usct_edge.runtime import Client, FrameError, load
from usct_edge.runtime.commands.assembly import Run
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.probes.roster import Roster
from usct_edge.runtime.readers import npy
from usct_edge.runtime.service import connections
from usct_edge.runtime.service.access import Access, listening
from usct_edge.runtime.stream.labels import Labels
from usct_edge.runtime.stream.shutdown import Shutdown

FRAME = scene(shape=(48, 56))[0]
LARGE = scene(shape=(256, 256))[0]
BODY = b"".join(npy.parts(FRAME))
READY = b"GET /ready HTTP/1.1\r\nHost: localhost\r\n\r\n"


def post(length, path="/frames"):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def status_of(client):
    with client.makefile("rb") as answer:
        return int(answer.readline().split()[1])


def is_closed(connection):
    return connection.socket.fileno() < 0


@pytest.fixture(scope="module")
def model():
    with load("a2a", "cpu") as engine:
        yield model_of(engine)


class Rig:
    """A service, its clock, and the connections that it has accepted."""

    def __init__(self, model, folder, opened):
        self.roster, self.folder, self.opened = Roster(model, folder / "store", "P"), folder, opened
        self.now, self.accepted = 0.0, []

    def start(self, certificate=None, signer=None):
        self.access, self.igtl = Access.open("127.0.0.1", 0, None, certificate), listening("127.0.0.1", 0, "--igtl")
        # Small socket buffers fill with one answer.
        self.access.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        run = Run(self.roster, self.folder / "out", {}, Labels("P"), True, access=self.access, igtl=self.igtl)
        self.pipeline, _ = self.opened.enter_context(run.started(Shutdown()))
        self.client = Client(self.access.url, certificate=signer)

    def dial(self, listener=None):
        client = self.opened.enter_context(socket.socket())
        client.settimeout(60)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        client.connect((listener or self.access.socket).getsockname())
        return client

    def connect(self, sent=b"", listener=None):
        """Return a new client that has sent these bytes, and the service's side of its connection."""
        count, client = len(self.accepted), self.dial(listener)
        client.sendall(sent)
        return client, eventually(lambda: self.accepted[count:])[0]

    def upload(self, count, length=10**8, path="/frames"):
        """Return the same, once the service has read the first `count` bytes of a body."""
        client, connection = self.connect(post(length, path) + bytes(count))
        eventually(lambda: connection.held_bytes == count)
        return client, connection

    def reasons(self, count):
        log = self.folder / "out/frames.jsonl"
        lines = eventually(lambda: len(lines := log.read_text().splitlines()) >= count and lines)
        return [json.loads(line).get("reason") for line in lines]


@pytest.fixture
def rig(model, tmp_path, monkeypatch, caplog):
    class Recorded(connections.Connection):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            rig.accepted.append(self)

    monkeypatch.setattr(connections, "Connection", Recorded)
    monkeypatch.setattr(connections, "monotonic", lambda: rig.now)
    monkeypatch.setattr(connections, "SWEEP_INTERVAL_S", 0.005)
    with ExitStack() as opened:
        yield (rig := Rig(model, tmp_path, opened))
    assert not [record for record in caplog.get_records("call") if record.exc_info or record.name == "asyncio"]


def test_clients_that_send_a_byte_every_7_s_keep_no_place_and_are_cut(rig):
    rig.start()
    slow = [rig.upload(1) for _ in range(8)] + [rig.upload(1, 1000, "/updates")]
    rig.now = 7
    for client, connection in slow:
        client.sendall(b"x")
        eventually(lambda connection=connection: connection.held_bytes == 2)
    line = rig.client(FRAME)[1]
    assert rig.client.offer(made_update(0, "P", line["weights"]))["active"] != line["weights"]
    assert not any(connection.is_cut for _, connection in slow)
    rig.now = 10.1
    assert [client.recv(1) for client, _ in slow] == [b""] * 9
    cut = "The client was too slow, and was disconnected after 2 bytes. Send the frame again."
    assert rig.reasons(9) == [None, *[cut] * 8]


def test_a_steady_client_may_take_long_but_speed_earns_no_credit(rig):
    rig.start()
    body = b"".join(npy.parts(LARGE))
    _, fast = rig.upload(5_000_000)
    client, steady = rig.connect(post(len(body)))
    eventually(lambda: not steady.is_idle)
    for start in range(0, len(body), 500_000):
        eventually(lambda start=start: steady.held_bytes == start)
        rig.now += 5
        client.sendall(body[start : start + 500_000])
    assert status_of(client) == 200 and rig.now == 25 and eventually(lambda: is_closed(fast))


def test_headers_have_a_deadline_and_a_kept_connection_a_longer_one(rig):
    rig.start()
    (silent, _), (partial, _), (kept, connection) = rig.connect(), rig.connect(READY[:-5]), rig.connect(READY)
    assert status_of(kept) == 200 and eventually(lambda: connection.timeout_s == 60)
    rig.now = 10
    assert silent.recv(1) == partial.recv(1) == b"" and not connection.is_cut
    rig.now = 70
    assert eventually(lambda: is_closed(connection))


@pytest.mark.parametrize("is_tls", [False, True])
def test_clients_that_do_not_read_keep_no_place_and_are_cut_as_is_a_stalled_handshake(rig, tmp_path, is_tls):
    authority, pem, signer = trustme.CA(), tmp_path / "server.pem", tmp_path / "signer.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(signer)
    rig.start(*([pem, signer] if is_tls else []))
    rig.client(LARGE)
    for _ in range(3):
        client = rig.dial()
        if is_tls:
            client = ssl.create_default_context(cafile=signer).wrap_socket(client, server_hostname="127.0.0.1")
        rig.opened.enter_context(client).sendall(READY.replace(b"ready", b"recent"))
        assert client.recv(12) == b"HTTP/1.1 200"
    rig.connect(b"\x16\x03\x01" if is_tls else b"G")
    stalled = rig.accepted[1:]
    np.testing.assert_array_equal(rig.client.recent("P")[0], LARGE)
    assert [connection.held_bytes // LARGE.nbytes for connection in stalled] == [1, 1, 1, 0]
    rig.now = 20
    assert eventually(lambda: all(map(is_closed, stalled)))


def test_at_the_limit_idle_connections_go_first_then_stalled_ones_and_never_a_prompt_one(rig, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    rig.start()
    _, stalled = rig.upload(10)
    rig.now = 1
    _, idle = rig.connect()
    rig.now = 2
    prompt, _ = rig.connect()
    rig.connect()
    assert is_closed(idle) and not stalled.is_cut
    rig.connect()
    assert is_closed(stalled)
    (waiting := rig.dial()).sendall(READY)
    prompt.sendall(post(len(BODY)) + BODY)
    assert status_of(prompt) == 200 and len(rig.accepted) == 5
    prompt.close()
    assert status_of(waiting) == 200


def test_stalled_uploads_give_up_their_memory_to_a_prompt_one(rig, monkeypatch):
    monkeypatch.setattr(connections, "MAX_HELD_BYTES", 2 * len(BODY))
    rig.start()
    _, older = rig.upload(len(BODY))
    rig.now = 0.01
    _, newer = rig.upload(len(BODY))
    rig.now = 0.02
    assert rig.client(FRAME)[1]["status"] == "ok" and older.is_cut and not newer.is_cut


def test_waiting_for_the_engine_has_no_deadline_and_a_ninth_whole_frame_is_refused(rig):
    rig.start()
    rig.pipeline.watchers.append(lambda outcome: released.wait(60))
    released = threading.Event()
    waiting = [rig.connect(post(len(BODY), "/frames?recorded=1") + BODY) for _ in range(8)]
    eventually(lambda: all(each.held_bytes == len(BODY) and not each.is_awaited for _, each in waiting))
    with pytest.raises(FrameError, match="limit is 8 frames"):
        rig.client(FRAME)
    idle, _ = rig.connect()
    rig.now = 1000
    assert idle.recv(1) == b""
    released.set()
    assert [status_of(client) for client, _ in waiting] == [200] * 8


def test_openigtlink_clients_that_do_not_read_make_way_and_are_cut(rig):
    rig.start()
    stalled = [rig.connect(listener=rig.igtl)[1] for _ in range(4)]
    eventually(lambda: not any(each.is_awaited for each in stalled))
    rig.client(np.tile(LARGE, (1, 2, 2)))
    eventually(lambda: all(each.is_awaited for each in stalled))
    rig.now = 9
    viewer, connection = rig.connect(listener=rig.igtl)
    with viewer.makefile("rb") as stream:
        header = stream.read(58)
        assert len(stream.read(int.from_bytes(header[42:50], "big"))) > 4 * 512 * 512
    eventually(lambda: not connection.is_awaited)
    rig.now = 1000
    assert eventually(lambda: all(map(is_closed, stalled))) and not connection.is_cut


def test_running_out_of_descriptors_gives_one_warning(rig, monkeypatch, caplog):
    def accept(listener):
        if next(failures, False):
            raise OSError(errno.EMFILE, "Too many open files")
        return original(listener)

    original, failures = socket.socket.accept, iter([True] * 5)
    monkeypatch.setattr(socket.socket, "accept", accept)
    rig.start()
    assert rig.client(FRAME)[1]["status"] == "ok" and caplog.text.count("Too many open files") == 1


def test_270_idle_connections_with_256_descriptors(tmp_path, monkeypatch):
    # No deadline can pass, so the service must make room by shedding.
    settings = "c.TIMEOUT_S = 1e9; c.MIN_SHED_LAG_S = 0; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    script = f"import resource, usct_edge.runtime.cli as cli, {connections.__name__} as c; {settings}; cli.main()"
    monkeypatch.setattr(support, "COMMAND", (support.COMMAND[0], "-c", script))
    with Service(tmp_path, "a2a", "--format", "npy") as service, ExitStack() as opened:
        idle = [opened.enter_context(socket.create_connection(("127.0.0.1", service.port), 60)) for _ in range(270)]
        assert service.client(FRAME)[1]["status"] == "ok" and idle[270 - 128].recv(1) == b""
        assert service.stop() == 0 and not service.errors.read_text()
    assert np.load(service.output / service.log()[0]["files"]["npy"]).shape == FRAME.shape
