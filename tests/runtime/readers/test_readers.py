"""Properties of the file readers: any layout gives the saved values or a message, and no damage gives a traceback."""

import h5py
import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.iq_scenes import complex_noise
from usct_edge.runtime import UsctError, open_iq
from usct_edge.runtime.models.mux.frames import open_frames


def save_hdf5(path, array):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan/data", data=array, compression="gzip")


SAVERS = {
    "a.npy": np.save,
    "b.npy": lambda path, array: np.save(path, np.asfortranarray(array).astype(array.dtype.newbyteorder(), "K")),
    "c.npz": lambda path, array: np.savez(path, data=array),
    "d.npz": lambda path, array: np.savez_compressed(path, data=np.asfortranarray(array)),
    "e.h5": save_hdf5,
    "f.mat": lambda path, array: scipy.io.savemat(path, {"data": array}, do_compression=True),
}
NAMES = "frame", "aperture", "z", "x"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@pytest.mark.parametrize("name", SAVERS)
@given(
    st.tuples(st.integers(1, 11), st.integers(2, 8), st.integers(9, 20), st.integers(9, 20)), st.permutations(range(4))
)
def test_iq_with_its_axes_named_is_read_back_exactly(folder, name, shape, order):
    frames = complex_noise(np.random.default_rng(0), *shape).astype(np.complex64)
    SAVERS[name](folder / name, frames.transpose(order))
    with open_iq(folder / name, axes=",".join(NAMES[n] for n in order)) as read:
        np.testing.assert_array_equal(list(read), frames)


@given(
    st.tuples(st.integers(1, 30), st.integers(2, 8), st.integers(9, 30), st.integers(9, 30)),
    st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 1, 0), (2, 3, 0, 1)]),
)
@settings(max_examples=150)
def test_iq_in_a_usual_order_is_read_rightly_or_not_at_all(folder, shape, order):
    frames = complex_noise(np.random.default_rng(0), *shape).astype(np.complex64)
    np.save(folder / "usual.npy", frames.transpose(order))
    try:
        with open_iq(folder / "usual.npy") as read:
            np.testing.assert_array_equal(list(read), frames)
    except UsctError as error:
        assert ",".join(NAMES[n] for n in order) in str(error)


@pytest.mark.parametrize("name", SAVERS)
@given(count=st.integers(1, 3), kind=st.sampled_from(["i2", "u2", "f4", "f8"]), merged=st.booleans())
@settings(max_examples=6)
def test_waveforms_are_read_back_exactly(folder, small, name, count, kind, merged):
    frames = np.random.default_rng(0).integers(999, size=(count, *small.frame_shape)).astype(kind)
    SAVERS[name](folder / name, frames := frames.reshape(count, -1, *frames.shape[3:]) if merged else frames)
    with open_frames(folder / name, small) as read:
        np.testing.assert_array_equal(list(read), frames)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAVERS)
@given(data=st.data())
def test_a_cut_or_scrambled_file_gives_frames_of_the_right_form_or_a_message(folder, name, data):
    SAVERS[name](path := folder / name, complex_noise(np.random.default_rng(0), 2, 3, 10, 11).astype(np.complex64))
    content = bytearray(path.read_bytes())
    at = data.draw(st.integers(0, 200) | st.integers(0, len(content) - 1))
    content[at : at + data.draw(st.sampled_from([1, 4, len(content)]))] = data.draw(st.binary(max_size=4))
    path.write_bytes(content)
    try:
        with open_iq(path) as read:
            assert all(frame.dtype.kind == "c" and frame.ndim == 3 for frame in read)
    except UsctError as error:
        assert name in str(error)
