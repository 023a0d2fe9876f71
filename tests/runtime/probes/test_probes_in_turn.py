"""Each probe's cine, brightness and clips are its own, whatever other probes send meanwhile."""

import json
import socket

import numpy as np
import pydicom
from scipy.io import loadmat

from tests.support.iq_scenes import scene
from tests.support.service import Service
from usct_edge.runtime import load
from usct_edge.runtime.commands.assembly import Run
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.models.registry import model_of
from usct_edge.runtime.probes.roster import MAX_PROBES, Roster
from usct_edge.runtime.readers import npy
from usct_edge.runtime.stream.shutdown import Shutdown
from usct_edge.runtime.writers.formats import chosen_formats


def cine(probe, seed):
    """Return six frames, of which the fourth has a glint 40 dB over the tissue."""
    frames = [scene(shape=(48, 56), seed=seed + n)[0] for n in range(6)]
    frames[3][:, 20, 20] = 100 * abs(frames[3]).max()
    return [Frame("http", n, samples, probe=probe, time_s=n / 20) for n, samples in enumerate(frames)]


def run(folder, frames):
    """Return each probe's B-mode images, and the lines of its clips."""
    with load("a2a", "cpu") as engine:
        model = model_of(engine)
        formats = chosen_formats("dicom-cine,mat-cine", model.formats())
        with Run(Roster(model), folder, formats).started(Shutdown()) as (pipeline, _):
            outcomes = [pipeline.submit(frame).result() for frame in frames]
    clips = [json.loads(line) for line in (folder / "clips.jsonl").read_text().splitlines()]
    return {
        probe: (
            [each.result.bmode for each in outcomes if each.frame.probe == probe],
            [line for line in clips if line["probe"] == probe],
        )
        for probe in {frame.probe for frame in frames}
    }


def stored(folder, clips):
    names = {kind: name for line in clips for kind, name in line["files"].items()}
    dicom = pydicom.dcmread(folder / names["dicom-cine"])
    return dicom.pixel_array, float(dicom.FrameTime), loadmat(folder / names["mat-cine"])["bmode_db"]


def test_two_probes_in_turn_give_the_same_cines_and_images_as_each_alone(tmp_path):
    cines = {"A": cine("A", 0), "B": cine("B", 10)}
    together = run(tmp_path / "both", [frame for pair in zip(*cines.values(), strict=True) for frame in pair])
    for probe, frames in cines.items():
        (images, clips), (alone, its_clips) = together[probe], run(tmp_path / probe, frames)[probe]
        np.testing.assert_array_equal(images, alone)
        assert [line["frames"] for line in clips] == [6, 6]
        assert abs(np.median(images[3]) - np.median(images[2])) < 6  # The glint leaves the tissue as bright as it was.
        for ours, theirs in zip(stored(tmp_path / "both", clips), stored(tmp_path / probe, its_clips), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_a_probe_that_leaves_memory_has_its_clips_finished(tmp_path):
    probes = [f"P{n}" for n in range(2 * MAX_PROBES)]
    found = run(tmp_path, [frame for probe in probes for frame in cine(probe, 0)[:2]])
    assert all([line["frames"] for line in found[probe][1]] == [2, 2] for probe in probes)


def test_overlapping_uploads_are_timed_in_the_order_of_their_numbers(tmp_path):
    body = b"".join(npy.parts(samples := scene(shape=(48, 56))[0]))
    with Service(tmp_path, "a2a", "--format", "dicom-cine") as service:
        with socket.create_connection(("127.0.0.1", service.port), timeout=300) as slow:
            slow.sendall(f"POST /frames HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode())
            service.client.status()  # The slow upload has begun by the time that this is answered.
            assert service.client(samples)[1]["frame"] == 0
            slow.sendall(body)
            assert slow.recv(12) == b"HTTP/1.1 200"
        service.stop()
    (path,) = service.output.glob("*.cine.dcm")
    assert pydicom.dcmread(path).NumberOfFrames == 2 and pydicom.dcmread(path).FrameTime > 0
