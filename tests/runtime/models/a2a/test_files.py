"""One cine, saved as users save it, by other people's writers."""

import h5py
import hdf5storage
import numpy as np
import pytest
import pyuff_ustb as uff
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from usct_edge.runtime import UsctError, open_iq

PAIRS = np.random.default_rng(0).integers(-99, 99, (3, 4, 20, 14, 2)).astype(np.int16)
CINE = PAIRS @ np.array([1, 1j])  # (frame, aperture, z, x)
FRAME, MATLAB = CINE[0], CINE.transpose(2, 3, 1, 0)
Z_M, X_M = 0.01 + 2e-4 * np.arange(20), 3e-4 * (np.arange(14) - 7)


def save(path, **arrays):
    if path.suffix == ".npy":
        np.save(path, *arrays.values())
    elif path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    elif path.name == "v5.mat":
        savemat(path, arrays, do_compression=True)
    elif path.suffix == ".mat":
        hdf5storage.savemat(str(path), arrays, store_python_metadata=False)
    else:
        with h5py.File(path, "w") as file:
            file.update({f"scan/{name}": array for name, array in arrays.items()})
    return path


def read(path, **choices):
    with open_iq(path, **choices) as frames:
        return np.stack([frames[n] for n in range(len(frames))]), frames.grid


def cell(*items):
    found = np.empty((len(items), 1), object)
    for n, item in enumerate(items):
        found[n, 0] = item
    return found


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "v5.mat", "v73.mat"])
@pytest.mark.parametrize(
    ("arrays", "expected", "axes"),
    [
        ({"iq": FRAME}, CINE[:1], None),
        ({"iq": FRAME.transpose(1, 2, 0).astype(np.complex64)}, CINE[:1], None),
        ({"iq": CINE}, CINE, None),
        ({"iq": CINE.transpose(0, 2, 3, 1)}, CINE, None),
        ({"iq": MATLAB}, CINE, "z,x,aperture,frame"),
        ({"iq": np.tile(MATLAB, 4)}, np.tile(CINE, (4, 1, 1, 1)), None),
        ({"iq": PAIRS}, CINE, None),
        ({"iq": PAIRS[0].transpose(1, 2, 0, 3)}, CINE[:1], None),
        ({"iq": PAIRS[0].transpose(0, 3, 1, 2)}, CINE[:1], " Aperture, part,z,x"),
        ({"I": PAIRS[..., 0], "Q": PAIRS[..., 1]}, CINE, None),
        ({"image_real": FRAME.real, "image_imag": FRAME.imag, "picture": abs(FRAME[0])}, CINE[:1], None),
        ({"iq": FRAME, "compound": FRAME[0], "envelopes": abs(FRAME), "clean": FRAME}, CINE[:1], None),
    ],
)
def test_every_container_and_layout_gives_the_same_frames_and_grid(tmp_path, name, arrays, expected, axes):
    got, grid = read(save(tmp_path / name, **arrays, z_mm=Z_M * 1e3, x_m=X_M, fs=np.array([[1e7]])), axes=axes)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_allclose([*grid.rows_m, *grid.columns], [*Z_M, *X_M])


@given(st.permutations(["frame", "aperture", "z", "x", "part"]), st.sampled_from("CF"))
def test_any_stated_order_is_read(tmp_path_factory, order, layout):
    values = PAIRS.transpose([["frame", "aperture", "z", "x", "part"].index(name) for name in order])
    for name in ("a.npy", "a.npz"):
        path = save(tmp_path_factory.mktemp("axes") / name, iq=values.copy(layout))
        np.testing.assert_array_equal(read(path, axes=",".join(order))[0], CINE)


@pytest.mark.parametrize("fields", [("real", "imag"), ("imag", "real"), ("I", "Q"), ("r", "i")])
def test_records_of_two_integers_are_complex(tmp_path, fields):
    values = np.empty(CINE.shape, [(name, "i2") for name in fields])
    for name in fields:
        values[name] = PAIRS[..., int(name in ("imag", "Q", "i"))]
    for name in ("a.npy", "a.h5"):
        np.testing.assert_array_equal(read(save(tmp_path / name, iq=values))[0], CINE)


@pytest.mark.parametrize(
    ("arrays", "choices", "message"),
    [
        ({"a": FRAME, "b": CINE}, {}, r"Pass --key with one of: a \(4, 20, 14\), b \(3, 4, 20, 14\)"),
        ({"a": FRAME}, {"key": "b"}, r"no IQ named 'b'. It holds a \(4, 20, 14\)"),
        ({"a": MATLAB}, {}, r"z,x,aperture,frame \(3 frames of 4 sub-apertures, 20 x 14\) or --axes z,x,frame,"),
        ({"a": np.tile(MATLAB, (3, 1))}, {}, r"or --axes z,x,aperture,frame \(3 frames of 12 sub-apertures"),
        ({"a": FRAME, "x_m": X_M * 1e3, "z_m": Z_M * 1e3}, {}, "not in the unit that it names"),
        ({"a": FRAME, "angle_rad": np.arange(14), "range_m": Z_M}, {}, "not in the unit that it names"),
        ({"a": FRAME[..., :5]}, {}, "--axes aperture,z,x .* or --axes z,x,aperture"),
        ({"a": FRAME}, {"axes": "z,x"}, "does not describe"),
        ({"a": FRAME}, {"axes": "z,aperture,x"}, "has 20 sub-apertures, and the limit for images of this size is 8"),
        ({"a": abs(FRAME)}, {}, "An envelope"),
        ({"a": FRAME[0]}, {}, "already compounded"),
        ({"a": CINE[:, :1]}, {}, "already compounded"),
        ({"a": MATLAB[:, :, :1]}, {}, "--axes z,x,aperture,frame .* or"),
        ({"a": np.tile(FRAME, (5, 1, 2))[..., :20]}, {}, "no short axis"),
        ({"a": CINE[:0]}, {}, "holds no frames"),
        ({"a": FRAME, "x_m": Z_M, "z_m": X_M}, {}, "z_m has 14 entries, where 20 are needed"),
        ({"a": np.array("text")}, {}, "no IQ"),
    ],
)
def test_doubt_names_what_the_file_holds_and_what_settles_it(tmp_path, arrays, choices, message):
    with pytest.raises(UsctError, match=message):
        read(save(tmp_path / "a.npz", **arrays), **choices)


def test_a_mesh_is_a_grid_and_one_with_no_unit_is_left_out_aloud(tmp_path, caplog):
    x, z = np.meshgrid(X_M, Z_M)
    grid = read(save(tmp_path / "a.npz", iq=FRAME, x_cm=100 * x, z_m=z))[1]
    np.testing.assert_allclose([*grid.rows_m, *grid.columns], [*Z_M, *X_M])
    assert read(save(tmp_path / "a.npz", iq=FRAME, x=X_M, z=Z_M))[1] is None and "has x and z" in caplog.text


def workspace(polar=False):
    step = [0.02, 0.5, 0] if polar else [0.8, 0, 0.5]
    grid = {
        "PDelta": np.array([step]),
        "Origin": np.array([[0 if polar else -5.0, 0, -4]]),
        "Size": np.array([[20.0, 14, 1]]),
    }
    return {
        "PData": grid | ({"Coord": "polar"} if polar else {}),
        "Trans": {"frequency": 2.5, "name": "P4-2v"},
        "Resource": {"Parameters": {"speedOfSound": 1500.0}},
        "RcvData": cell(np.zeros((64, 32, 4, 2), np.int16)),
    }


@pytest.mark.parametrize("name", ["v5.mat", "v73.mat"])
def test_verasonics_workspaces(tmp_path, name):
    pages, wavelength = MATLAB[:, :, None], 0.6e-3

    def saved(**arrays):
        (tmp_path / name).unlink(missing_ok=True)
        return save(tmp_path / name, **arrays)

    one_page = pages[..., :1, :]
    path = saved(IData=cell(one_page.real, pages.real), QData=cell(one_page.imag, pages.imag), **workspace())
    with pytest.raises(UsctError, match=r"--key with one of: IData\{1\} \(20, 14, 1, 1, 3\), IData\{2\}"):
        read(path)
    got, grid = read(path, key="IData{2}")
    np.testing.assert_array_equal(got, CINE)
    np.testing.assert_allclose(grid.rows_m, (0.5 * np.arange(20) - 4) * wavelength, atol=1e-12)
    np.testing.assert_allclose(grid.columns, (0.8 * np.arange(14) - 5) * wavelength)

    path = saved(IQData=cell(pages[..., 1], pages), **workspace(polar=True))
    with pytest.raises(UsctError, match=r"one of: IQData\{1\} .*IQData\{2\}"):
        read(path)
    got, grid = read(path, key="IQData{1}")
    np.testing.assert_array_equal(got, CINE[1:2])
    np.testing.assert_allclose([grid.columns[0], grid.rows_m[2], *grid.apex_m], [-0.13, wavelength, 0, -4 * wavelength])

    with pytest.raises(UsctError, match=r"pagesPerFrame.*ReconInfo\.pagenum"):
        read(saved(IQData=cell(pages[..., :1, :]), **workspace()))
    with pytest.raises(UsctError, match="no Q beside it"):
        read(saved(IData=cell(pages.real), **workspace()))


def write_uff(path, scan, data, reverse=False):
    beamformed = uff.BeamformedData(scan=scan, data=data.T if reverse else data)
    beamformed.write(str(path), "b_data", ignore_missing_compulsory_fields=True)
    return path


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("sector", [False, True])
def test_uff_pixels_go_where_the_files_own_positions_put_them(tmp_path, sector, reverse):
    scan = uff.LinearScan(x_axis=X_M, z_axis=Z_M)
    if sector:
        origin = uff.Point(distance=0.004, azimuth=np.pi, elevation=0.0)
        scan = uff.SectorScan(azimuth_axis=100 * X_M, depth_axis=Z_M, origin=origin)
    data = (scan.x + 1j * scan.z)[:, None, None, None] * np.arange(1, 13).reshape(1, 1, 4, 3)
    got, grid = read(write_uff(tmp_path / "a.uff", scan, data, reverse))
    x_m, z_m = grid.positions_m()
    np.testing.assert_allclose(got, (x_m + 1j * z_m) * np.arange(1, 13).reshape(4, 3).T[..., None, None], atol=1e-7)
    assert (grid.apex_m is not None) == sector


def test_compounded_formats_are_refused_with_the_reason(tmp_path):
    scan = uff.LinearScan(x_axis=X_M, z_axis=Z_M)
    with pytest.raises(UsctError, match="has one wave"):
        read(write_uff(tmp_path / "a.uff", scan, CINE.reshape(-1, 1, 1, 12)[:, :, :, :4]))
    for name, message in (
        ("tracks/track_0/data/beamformed_data/values", "zea's"),
        ("US/US_DATASET0000/data/real", "PICMUS"),
    ):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file[name] = PAIRS[0]
        with pytest.raises(UsctError, match=message):
            read(tmp_path / "a.h5")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.h5", "v5.mat", "v73.mat"])
def test_a_file_cut_short_is_refused(tmp_path, name):
    path = save(tmp_path / name, iq=CINE)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UsctError, match="cannot be read"):
        read(path)


@pytest.mark.parametrize("name", ["v5.mat", "v73.mat"])
def test_a_verasonics_ring_buffer_is_read_in_order_and_a_lost_grid_is_explained(tmp_path, name, caplog):
    def saved(frames, last, **changes):
        (tmp_path / name).unlink(missing_ok=True)
        arrays = workspace() | {"Resource": {"InterBuffer": {"lastFrame": float(last)}}} | changes
        return read(save(tmp_path / name, IQData=cell(frames.transpose(2, 3, 1, 0)[:, :, None]), **arrays))

    np.testing.assert_array_equal(saved(np.roll(CINE, 1, 0), 1)[0], CINE)
    np.testing.assert_array_equal(saved(np.concatenate([CINE, 0 * CINE]), len(CINE))[0], CINE)
    plain, padded = (saved(np.pad(CINE, ((0, 0), (0, 0), (0, rows), (0, 0))), 0)[1] for rows in (0, 4))
    assert padded.rows_m[:20] == plain.rows_m and padded.columns == plain.columns
    named = workspace()["PData"] | {"PDelta": {"dX": 0.8, "dY": 0.0, "dZ": 0.5}}
    assert saved(CINE, 0, PData=named)[1] == plain and not caplog.text
    assert saved(CINE, 0, Trans={"name": "L7"})[1] is None and "no Trans.frequency" in caplog.text


@pytest.mark.parametrize(
    ("values", "expected", "axes"),
    [
        (FRAME[..., None], CINE[:1], None),
        (FRAME[..., None], CINE[:1], "aperture,z,x"),
        (FRAME.transpose(1, 2, 0)[..., None, None], CINE[:1], None),
        (CINE[..., None], CINE, None),
        (PAIRS[..., None], CINE, None),
        (PAIRS[0, ..., None, :], CINE[:1], None),
    ],
)
def test_a_trailing_axis_of_1_is_ignored(tmp_path, values, expected, axes):
    np.testing.assert_array_equal(read(save(tmp_path / "a.npy", iq=values), axes=axes)[0], expected)


def scan_of(step_m, **more):
    return {"z_m": step_m * np.arange(20), "x_m": step_m * np.arange(14)} | more


def save_groups(path, groups):
    if path.suffix == ".mat":
        return save(path, **groups)
    with h5py.File(path, "w") as file:
        for name, item in groups.items():
            file.update({f"{name}/{key}": item[key] for key in item} if isinstance(item, dict) else {name: item})
    return path


@pytest.mark.parametrize("name", ["a.h5", "v5.mat", "v73.mat"])
@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ({"a": scan_of(1e-4, iq=FRAME), "b": scan_of(4e-4, iq=FRAME)}, 1e-4),
        ({"a": scan_of(1e-4, iq=FRAME), "range_m": Z_M, "angle_rad": X_M} | scan_of(4e-4), 1e-4),
        ({"a": {"iq": FRAME}, "b": scan_of(4e-4, iq=FRAME)} | scan_of(1e-4), 1e-4),
        ({"a": {"iq": FRAME}, "b": {"iq": FRAME}, "grid": scan_of(1e-4)}, 1e-4),
        ({"a": {"iq": FRAME}, "b": scan_of(4e-4, iq=FRAME)}, None),
        ({"a": {"iq": FRAME}, "b": scan_of(4e-4), "c": scan_of(1e-4)}, "b.z_m and c.z_m differ"),
    ],
)
def test_a_scan_takes_the_nearest_grid_and_never_that_of_another_scan(tmp_path, caplog, name, groups, expected):
    path, key = save_groups(tmp_path / name, groups), "a/iq" if name == "a.h5" else "a.iq"
    if expected is None:
        assert read(path, key=key)[1] is None and "beside the IQ" in caplog.text
    elif isinstance(expected, str):
        with pytest.raises(UsctError, match=expected):
            read(path, key=key)
    else:
        assert read(path, key=key)[1].even_steps_m() == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    ("values", "expected"), [(MATLAB, CINE), (MATLAB[..., 0], CINE[:1]), (MATLAB[:, :, :, None], CINE)]
)
def test_a_squeezed_verasonics_buffer_is_read_with_the_axes_that_its_message_gives(tmp_path, values, expected):
    path = save(tmp_path / "v5.mat", IData=cell(values.real), QData=cell(values.imag), **workspace())
    with pytest.raises(UsctError, match="pass --axes") as caught:
        read(path)
    got, grid = read(path, axes=str(caught.value).split()[-1].rstrip("."))
    np.testing.assert_array_equal(got, expected)
    assert grid.even_steps_m() == pytest.approx([0.3e-3, 0.48e-3])


def moved_uff(path, kind, has_positions=True):
    """Write a UFF file whose pixels hold their own positions, which its axes alone do not give."""
    angles = 100 * X_M
    if kind in ("shifted", "rotated"):
        points = (X_M + 1j * Z_M[:, None] + 0.015) * (np.exp(0.2j) if kind == "rotated" else 1)
        scan = {"x_axis": X_M, "z_axis": Z_M, "transform/translation/distance": 0.015}
    else:
        rays = np.sin(angles) + 1j * np.cos(angles)
        origins = {"one apex": 0 * rays - 0.015j, "convex": 0.04 * rays - 0.04j, "no apex": 1e3 * X_M**2 + 0j}[kind]
        points = origins + Z_M[:, None] * rays
        scan = {"azimuth_axis": angles, "depth_axis": Z_M}
        for n, origin in enumerate(origins, 1):
            scan[f"origin/origin_{n:04}/distance"] = abs(origin)
            scan[f"origin/origin_{n:04}/azimuth"] = np.arctan2(origin.real, origin.imag)
    pixels = points.ravel("F")
    if has_positions:
        scan |= {"x": pixels.real.astype("f4"), "z": pixels.imag.astype("f4")}
    return save_groups(path, {"b/data": pixels[:, None, None] * np.ones(4), "b/scan": scan})


@pytest.mark.parametrize("kind", ["shifted", "one apex", "convex"])
def test_a_moved_uff_scan_takes_its_grid_from_its_positions(tmp_path, kind):
    got, grid = read(moved_uff(tmp_path / "a.uff", kind))
    np.testing.assert_allclose(grid.positions_m(), [got[0, 0].real, got[0, 0].imag], atol=1e-7)
    with pytest.raises(UsctError, match="a transform or several origins"):
        read(moved_uff(tmp_path / "a.uff", kind, has_positions=False))


@pytest.mark.parametrize("kind", ["rotated", "no apex"])
def test_a_uff_scan_that_no_grid_describes_is_refused(tmp_path, kind):
    with pytest.raises(UsctError, match="upright rectangle or one sector"):
        read(moved_uff(tmp_path / "a.uff", kind))


@pytest.mark.parametrize("name", ["channels", "channel_iq", "ChannelData", "raw_data"])
def test_an_array_named_as_channel_data_is_refused_or_passed_over(tmp_path, name):
    with pytest.raises(UsctError, match=r"channel data\. Open it with open_channels"):
        read(save(tmp_path / "a.h5", **{name: FRAME}))
    np.testing.assert_array_equal(read(save(tmp_path / "a.h5", **{name: FRAME}, iq=CINE))[0], CINE)
