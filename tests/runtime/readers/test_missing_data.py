"""An array is read only if all of it is present and intact, and only as far as it is needed."""

import io
import os
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tests.support.iq_scenes import complex_noise
from usct_edge.runtime import UsctError, open_iq
from usct_edge.runtime.models.mux.frames import open_frames
from usct_edge.runtime.readers import byte_sources, stored_array
from usct_edge.runtime.readers.arrays import open_arrays
from usct_edge.runtime.readers.regions import read_masks

CINE = complex_noise(np.random.default_rng(0), 6, 4, 24, 20).astype(np.complex64)


def read(path, **choices):
    with open_iq(path, **choices) as frames:
        return np.stack(list(frames))


def refused_on_opening(path, message):
    with pytest.raises(UsctError, match=message), open_iq(path):
        pass


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@contextmanager
def memory_under(most_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def save_virtual(folder, halves=(0, 1)):
    layout = h5py.VirtualLayout(CINE.shape, CINE.dtype)
    for half in halves:
        save_hdf5(folder / f"{half}.h5", part=CINE[half::2])
        source = h5py.VirtualSource(f"{half}.h5", "part", CINE[half::2].shape)
        layout[half::2] = source[:3] if half else source
    with h5py.File(folder / "scan.h5", "w") as file:
        file.create_virtual_dataset("iq", layout)
    return folder / "scan.h5"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "1.h5").unlink(), "source file 1.h5 is missing"),
        (lambda folder: save_hdf5(folder / "1.h5", other=CINE), "source part in 1.h5 is missing"),
        (lambda folder: save_hdf5(folder / "0.h5", part=CINE[:2]), "in 0.h5 has the shape .* does not fill"),
        (lambda folder: save_hdf5(folder / "1.h5", part=CINE[:2]), "in 1.h5 has the shape .* does not fill"),
        (lambda folder: save_virtual(folder, [0]), "5,760 of the 11,520 values .* have no source"),
    ],
)
def test_a_virtual_dataset_needs_all_its_sources(tmp_path, spoil, message):
    np.testing.assert_array_equal(read(path := save_virtual(tmp_path)), CINE)
    spoil(tmp_path)
    refused_on_opening(path, message)


def test_unwritten_storage_is_named(tmp_path, small):
    with h5py.File(path := tmp_path / "scan.h5", "w") as file:
        file.create_dataset("iq", CINE.shape, CINE.dtype, chunks=(1, 4, 16, 20))[:4] = CINE[:4]
    refused_on_opening(path, r"4 of the 12 chunks of iq were never written, from index \(4, 0, 0, 0\)")
    with h5py.File(path, "w") as file:
        file.create_dataset("waveforms", (2, *small.frame_shape), "f4")
    with pytest.raises(UsctError, match="created but never written"), open_frames(path, small):
        pass


def test_an_external_raw_file_must_be_whole(tmp_path):
    CINE.tofile(raw := tmp_path / "iq.raw")
    with h5py.File(path := tmp_path / "scan.h5", "w") as file:
        file.create_dataset("iq", CINE.shape, CINE.dtype, external=[(str(raw), 0, h5py.h5f.UNLIMITED)])
    with open_iq(path) as frames:
        np.testing.assert_array_equal(frames[5], CINE[5])
        os.truncate(raw, 1000)
        with pytest.raises(UsctError, match="cut short while"):
            frames[5]
    refused_on_opening(path, "iq.raw, has 1,000 of its 92,160 bytes")
    raw.unlink()
    refused_on_opening(path, "iq.raw, is missing")


def test_links_are_followed_and_a_broken_one_is_named(tmp_path):
    save_hdf5(tmp_path / "data.h5", iq=CINE)
    links = {"iq": h5py.ExternalLink("data.h5", "iq"), "latest": h5py.SoftLink("/iq"), "loop": h5py.SoftLink("/")}
    path = save_hdf5(tmp_path / "scan.h5", **links, notes=h5py.SoftLink("/gone"), roi_a=np.ones((24, 20)))
    np.testing.assert_array_equal(read(path), CINE)
    np.testing.assert_array_equal(read(path, key="latest"), CINE)
    (tmp_path / "data.h5").unlink()
    refused_on_opening(path, "iq links to iq in data.h5, which is missing")


def test_a_writer_can_append_to_files_that_are_being_read(tmp_path):
    with h5py.File(path := tmp_path / "growing.h5", "w") as file:
        file.create_dataset("iq", data=CINE, maxshape=(None, *CINE.shape[1:]), chunks=(1, *CINE.shape[1:]))
    save_hdf5(tmp_path / "data.h5", iq=CINE)
    linked = save_hdf5(tmp_path / "link.h5", iq=h5py.ExternalLink("data.h5", "iq"))
    writer = (
        "import h5py\n"
        "for name in 'data.h5', '0.h5', 'scan.h5': h5py.File(name, 'a').close()\n"
        "with h5py.File('growing.h5', 'a') as file: file['iq'].resize(7, 0); file['iq'][6] = 1j"
    )
    with open_iq(path) as growing, open_iq(linked) as link, open_iq(save_virtual(tmp_path)) as virtual:
        np.testing.assert_array_equal([growing[0], link[0], virtual[0]], CINE[[0, 0, 0]])
        subprocess.run([sys.executable, "-c", writer], cwd=tmp_path, check=True)
        np.testing.assert_array_equal(list(growing), CINE)
    with h5py.File(path):  # The caller's own lock is no obstacle.
        assert len(read(path)) == 7


SAVERS = {
    "a.npy": np.save,
    "a.npz": lambda path, cine: np.savez(path, iq=cine),
    "a.h5": lambda path, cine: save_hdf5(path, iq=cine),
    "a.mat": lambda path, cine: scipy.io.savemat(path, {"iq": cine}),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("change", ["cut short", "changed"])
def test_a_file_that_changes_while_it_is_read_gives_a_message(tmp_path, name, change):
    SAVERS[name](path := tmp_path / name, CINE)
    SAVERS[name](other := tmp_path / f"other-{name}", CINE[::-1])
    os.utime(path, (0, 0))
    with open_iq(path) as frames:
        first = frames[0]
        path.write_bytes(other.read_bytes() if change == "changed" else b"")
        with pytest.raises(UsctError, match=f"{change} while it was being read"):
            frames[1]
    np.testing.assert_array_equal(first, CINE[0])


@pytest.mark.parametrize("kept_bytes", [0, byte_sources.MAX_KEPT_BYTES])
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npz", lambda path: np.savez(path, iq=CINE)),
        ("a.npz", lambda path: np.savez_compressed(path, iq=CINE)),
        ("a.mat", lambda path: scipy.io.savemat(path, {"iq": CINE}, do_compression=True)),
    ],
)
def test_a_failed_checksum_refuses_every_frame(tmp_path, monkeypatch, name, save, kept_bytes):
    monkeypatch.setattr(byte_sources, "MAX_KEPT_BYTES", kept_bytes)
    save(path := tmp_path / name)
    np.testing.assert_array_equal(read(path), CINE)
    with path.open("r+b") as file:
        file.seek(CINE[0].nbytes * 3 // 2)
        file.write(bytes(4096))
    refused_on_opening(path, "is damaged")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.mat"])
@pytest.mark.parametrize("skipped_bytes", [1, 10**9])
def test_interleaved_frames_are_read_in_bounded_memory(tmp_path, monkeypatch, name, skipped_bytes):
    cine = complex_noise(np.random.default_rng(0), 400, 2, 16, 16).astype(np.complex64)
    monkeypatch.setattr(stored_array, "BATCH_BYTES", 45 * cine[0].nbytes)
    monkeypatch.setattr(stored_array, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(stored_array, "MIN_SKIPPED_BYTES", skipped_bytes)
    monkeypatch.setattr(byte_sources, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(byte_sources, "PIECE_BYTES", 20_000)
    SAVERS[name](tmp_path / name, np.asfortranarray(cine))
    with memory_under(cine.nbytes / 3), open_iq(tmp_path / name) as frames:
        assert all((frames[n] == cine[n]).all() for n in (0, 44, 45, 399, 1))


def test_oversized_declarations_are_refused_unread(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<c8", "fortran_order": False, "shape": (10**9, 4, 24, 20)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("iq.npy", header.getvalue() + CINE.tobytes())
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        file.create_dataset("iq", (10**9, 4, 24, 20), "c8", chunks=(1, 4, 24, 20))
    with h5py.File(save_hdf5(tmp_path / "grid.h5", iq=CINE, x_m=np.arange(20) / 1e3), "a") as file:
        for name in ("z_m", "roi_a"):
            file.create_dataset(name, (3 * 10**8,), "f8", chunks=True)
    with h5py.File(save_hdf5(tmp_path / "a.uff", **{"b/data": CINE}), "a") as file:
        file.create_dataset("b/scan/z_axis", (3 * 10**8,), "f8", chunks=True)
    with memory_under(5e6):
        refused_on_opening(tmp_path / "a.npz", r"iq is cut short, at 92,160 bytes, for its shape of \(1000000000,")
        refused_on_opening(tmp_path / "frames.h5", "1,000,000,000 chunks of iq were never written")
        refused_on_opening(tmp_path / "grid.h5", "z_m has 300000000 entries, where 24 are needed")
        refused_on_opening(tmp_path / "a.uff", "scan/z_axis has 300,000,000 entries")
        with pytest.raises(UsctError, match=r"roi_a .* has the shape \(300000000,\)"):
            read_masks(tmp_path / "grid.h5", (24, 20))


def element(kind, content, order="<"):
    return struct.pack(f"{order}II", kind, len(content)) + content + bytes(-len(content) % 8)


@pytest.mark.parametrize("compressed", [False, True])
def test_matlab_5_objects_and_large_variables_are_left_unread(tmp_path, compressed):
    large = np.zeros((1000, 1000))
    variables = {"other": large, "run": {"before": large, "iq": CINE}, "sparse": scipy.sparse.eye(3).tocsc()}
    scipy.io.savemat(path := tmp_path / "a.mat", variables, do_compression=compressed)
    # MATLAB saves a string, table or datetime as class 17, which has three names and no dimensions.
    names = b"".join(element(1, name) for name in (b"when", b"MCOS", b"datetime"))
    with path.open("ab") as file:
        file.write(element(14, element(6, struct.pack("<II", 17, 0)) + names + element(14, b"")))
    with memory_under(large.nbytes / 4):
        np.testing.assert_array_equal(read(path), CINE)


@pytest.mark.parametrize(("order", "mark"), [("<", b"\0\1IM"), (">", b"\1\0MI")])
def test_matlab_5_doubles_that_are_stored_as_integers_are_read_in_either_byte_order(tmp_path, order, mark):
    parts = [
        (6, struct.pack(f"{order}II", 0x806, 0)),
        (5, struct.pack(f"{order}ii", 2, 2)),
        (1, b"a"),
        (2, bytes([1, 2, 3, 250])),
        (3, struct.pack(f"{order}4h", -300, 0, 1, 2)),
    ]
    matrix = element(14, b"".join(element(*part, order) for part in parts), order)
    (path := tmp_path / "a.mat").write_bytes(b"MATLAB 5.0".ljust(124) + mark + matrix)
    with open_arrays(path) as arrays:
        assert arrays["a"][...].tolist() == scipy.io.loadmat(path)["a"].tolist() == [[1 - 300j, 3 + 1j], [2, 250 + 2j]]


def test_any_error_while_a_file_is_opened_is_one_message(tmp_path, small, monkeypatch):
    path = save_hdf5(tmp_path / "a.h5", **{"a/clean": CINE, "b/clean": CINE})
    refused_on_opening(path, "--key with one of: a/clean .*, b/clean")
    monkeypatch.setattr("usct_edge.runtime.models.a2a.frames._likeliest", lambda *_: 1 / 0)
    refused_on_opening(path, "a.h5 cannot be read as IQ: division by zero")


@pytest.mark.parametrize("count", [(), (2,)])
def test_waveforms_may_have_a_trailing_axis_of_1(tmp_path, small, count):
    waveforms = np.random.default_rng(0).integers(99, size=(*count, *small.frame_shape), dtype=np.int16)
    np.save(tmp_path / "a.npy", waveforms[..., None])
    with open_frames(tmp_path / "a.npy", small) as frames:
        np.testing.assert_array_equal(list(frames), waveforms.reshape(-1, *small.frame_shape))
