"""DICOM's patients, studies and depths, as an archive and a viewer see them."""

import http.client
import io
import json
import re
import socket
import subprocess
from contextlib import closing, suppress
from datetime import datetime

import numpy as np
import pydicom
import pytest

from tests.support.iq_scenes import scene
from tests.support.service import Service, eventually
from usct_edge.runtime import FrameError, load
from usct_edge.runtime.engines.examination import Identity
from usct_edge.runtime.readers import npy
from usct_edge.runtime.stream import examinations

FRAME = scene(shape=(48, 56))[0]
GLINT = FRAME.copy()
GLINT[:, 5, 5] = 60
BODY = b"".join(npy.parts(FRAME))
NAME = "Yamada^Tarō=山田^太郎"


def ask(port, method, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body)
        return connection.getresponse().read()


@pytest.fixture
def run(cli, tmp_path_factory):
    def call(*options, **grid):
        np.savez((folder := tmp_path_factory.mktemp("run")) / "scan.npz", iq=FRAME, **grid)
        source = "--engine", "a2a", "--input", folder / "scan.npz", "--output", folder / "out"
        cli("run", *source, "--format", "dicom", *options)
        return pydicom.dcmread(folder / "out/scan_000000.dcm")

    return call


@pytest.fixture
def orthanc(tool, tmp_path):
    """The HTTP port of an empty Orthanc, which refuses other machines and has no DICOM port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"HttpPort": port, "RemoteAccessAllowed": False, "DicomServerEnabled": False}
    settings |= dict.fromkeys(("StorageDirectory", "IndexDirectory"), str(tmp_path / "archive"))
    (path := tmp_path / "orthanc.json").write_text(json.dumps(settings | {"DefaultEncoding": "Utf8"}))

    def is_ready():
        assert process.poll() is None
        with suppress(ConnectionError):
            return ask(port, "GET", "/system")

    with subprocess.Popen([tool("Orthanc"), path]) as process:
        try:
            eventually(is_ready)
            yield port
        finally:
            process.kill()


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    """A stopped service that had two examinations of two frames each, and refused some requests."""
    options = "--format", "dicom,dicom-cine", "--patient-id", "SECRET-1", "--patient-name", "Secret^Jane"
    with Service(tmp_path_factory.mktemp("examined"), "a2a", *options, "--pixel-mm", "0.1,0.3") as service:
        service.client(FRAME)
        service.client(FRAME, patient_id="SECRET-1")
        service.client.start_examination("SECRET-2", NAME, "knee")
        service.client(GLINT)
        service.client(GLINT, patient_id="SECRET-2", patient_name=NAME, study_id="knee")
        for query in ("patient_id=Secret%5C1", "patient_name=Secret%E9", "patient_name=A&Secret", "patient_id="):
            assert json.loads(ask(service.port, "POST", f"/frames?{query}", BODY))["fault"] == "bad-request"
            assert "error" in json.loads(ask(service.port, "POST", f"/examination?{query}"))
        with socket.create_connection(("127.0.0.1", service.port), 60) as malformed:
            malformed.sendall(b"POST /frames?patient_name=Jane Secret HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b" 400 " in malformed.recv(20)
        service.public = ask(service.port, "GET", "/metrics") + ask(service.port, "GET", "/status")
        service.stop()
        service.public += service.process.stdout.read()
    return service


def test_orthanc_reads_two_examinations_back_as_two(examined, orthanc):
    for path in examined.output.glob("*.dcm"):
        assert json.loads(ask(orthanc, "POST", "/instances", path.read_bytes()))["Status"] == "Success"
    found = {}
    for study in json.loads(ask(orthanc, "GET", "/studies?expand")):
        patient, tags = study["PatientMainDicomTags"], study["MainDicomTags"]
        instances = json.loads(ask(orthanc, "GET", f"/studies/{study['ID']}/instances"))
        files = [
            pydicom.dcmread(io.BytesIO(ask(orthanc, "GET", f"/instances/{each['ID']}/file"))) for each in instances
        ]
        assert {(file.StudyDate, file.StudyTime) for file in files} == {(tags["StudyDate"], tags["StudyTime"])}
        frames = sorted((file.InstanceNumber, file.get("NumberOfFrames", 1)) for file in files)
        found[patient["PatientID"], patient["PatientName"], tags["StudyID"]] = frames
    assert found == {
        ("SECRET-1", "Secret^Jane", ""): [(1, 1), (1, 2), (2, 1)],
        ("SECRET-2", NAME, "knee"): [(3, 1), (3, 2), (4, 1)],
    }
    assert [len(json.loads(ask(orthanc, "GET", path))) for path in ("/patients", "/studies")] == [2, 2]


def test_no_patient_reaches_a_log_the_metrics_or_the_terminal(examined):
    paths = [examined.errors, *examined.output.glob("*.json*")]
    text = (examined.public + b"".join(path.read_bytes() for path in paths)).decode()
    assert len(examined.log()) == 8 and not re.search("secret|jane|yamada|traceback", text, re.IGNORECASE)


def test_a_new_examination_starts_new_cine_state(examined):
    first, second = (pydicom.dcmread(examined.output / f"http_00000{n}.dcm") for n in (0, 2))
    with load("a2a", "cpu") as engine:  # Within one cine, the glint would not set the 0 dB level.
        np.testing.assert_allclose(second.pixel_array, (engine(GLINT).bmode + 60) / 60 * 255, atol=0.51)
    assert first.SeriesInstanceUID != second.SeriesInstanceUID


def test_runs_are_separate_studies_unless_patient_and_study_id_are_the_same(run, monkeypatch):
    class Clock(datetime):
        @classmethod
        def now(cls):
            return datetime(2026, 3, 4, 5, 6, 7)

    monkeypatch.setattr("usct_edge.runtime.engines.examination.datetime", Clock)
    first, second = run(), run()
    assert re.fullmatch("UNIDENTIFIED-[0-9A-F]{12}", first.PatientID) and first.PatientID != second.PatientID
    assert (first.StudyDate, first.StudyTime) == ("20260304", "050607")
    a, again, b = (run("--patient-id", patient, "--study-id", "1").StudyInstanceUID for patient in "AAB")
    assert a == again and len({a, b, first.StudyInstanceUID, second.StudyInstanceUID}) == 4


def test_a_request_never_takes_another_patients_name_or_study(monkeypatch):
    monkeypatch.setattr(examinations, "MAX_EXAMINATIONS", 5)
    known = examinations.Examinations(Identity("A", "Ann"))
    first = known.current
    assert known.named(Identity()) is known.named(Identity("A")) is first
    given = Identity("B"), Identity("A", "Bob"), Identity(patient_name="Cy"), Identity(study_id="2")
    others = [known.named(each) for each in given]
    generated = others[2].identity.patient_id
    assert generated.startswith("UNIDENTIFIED-") and others == [known.named(each) for each in given]
    assert [each.identity for each in others] == [*given[:2], Identity(generated, "Cy"), Identity("A", "Ann", "2")]
    known.start(Identity("A", "Ann"))
    assert len({each.study_uid for each in (first, known.current, *others)}) == 6
    assert known.named(given[0]) is others[0] and "Ann" not in repr((first, first.identity))
    for number in range(5):
        known.named(Identity(str(number)))
    assert known.named(given[0]) != others[0] and known.named(Identity("A")) is known.current


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("patient_id", "Z" * 65, "patient ID has 65 bytes"),
        ("patient_name", "Z" * 65, "limit for DICOM is 64"),
        ("study_id", "Z" + "é" * 8, "limit for DICOM is 16"),
        ("patient_id", "Z\\Z", "backslash"),
        ("patient_name", "Z\nZ", "control character"),
        ("patient_name", "Z\udce9", "not UTF-8"),
        ("patient_name", "Z^Z^Z^Z^Z^Z", "5 components"),
        ("patient_name", "Z=Z=Z=Z", "3 groups"),
        ("patient_id", " ", "blank"),
    ],
    ids=range(9),
)
def test_what_dicom_cannot_hold_is_refused_without_being_quoted(name, text, reason):
    with pytest.raises(FrameError, match=reason) as refusal:
        Identity.checked({name: text})
    assert "Z" not in str(refusal.value)


def test_the_longest_values_are_valid(run, tool):
    image = run("--patient-id", "1" * 64, "--patient-name", "é" * 30 + "^Ann", "--study-id", "é" * 8)
    report = subprocess.run([tool("dciodvfy"), image.filename], capture_output=True, text=True, errors="replace").stderr
    assert "Error" not in report and "USImage" in report, report


@pytest.mark.parametrize("direction", [1, -1])
def test_the_reference_pixel_gives_true_depths(run, direction):
    z_mm, x_mm = 7.73 + 0.1 * np.arange(48), -6.1 + 0.3 * np.arange(56)
    (region,) = run(z_m=z_mm[::direction] / 1e3, x_m=x_mm / 1e3).SequenceOfUltrasoundRegions
    assert (region.ReferencePixelX0, region.ReferencePixelY0) == (20, -77)
    rows = np.arange(48) - region.RegionLocationMinY0 - region.ReferencePixelY0
    columns = np.arange(56) - region.RegionLocationMinX0 - region.ReferencePixelX0
    np.testing.assert_allclose(region.ReferencePixelPhysicalValueY + rows * region.PhysicalDeltaY, z_mm / 10)
    np.testing.assert_allclose(region.ReferencePixelPhysicalValueX + columns * region.PhysicalDeltaX, x_mm / 10)
