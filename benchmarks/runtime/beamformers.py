"""Our beamformer beside PyMUST, ultraspy and vbeam, on the same grids, and the frame rate from channels to B-mode.

pip install ultraspy vbeam jax
python -m benchmarks.runtime.beamformers

The rivals are given IQ, so their times leave out the demodulation. Ours starts from RF, and checks every channel.
"""

import argparse
import operator
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from tests.support import echoes
from tests.support.echoes import CENTRE_HZ, SPEED_M_S
from usct_edge.runtime import ChannelOptions, Grid, beamform, load, open_channels

END_TO_END = "ours, and denoised to a B-mode"
SAMPLING_HZ = 4 * CENTRE_HZ


class Case(NamedTuple):
    elements_m: np.ndarray
    angles_rad: np.ndarray  # of plane waves, or of the virtual sources from the z axis
    sources_m: np.ndarray | None
    grid: Grid
    f_number: float

    @property
    def delays_s(self):
        if self.sources_m is None:
            return echoes.plane_delays_s(self.elements_m, self.angles_rad)
        return echoes.diverging_delays_s(self.elements_m, self.sources_m)


TILTS = np.radians([-15, -5, 5, 15])
CASES = {
    "7 plane waves, 128 elements, 400 x 256": Case(
        echoes.array_m(128),
        np.radians(np.linspace(-6, 6, 7)),
        None,
        Grid.of(np.linspace(5e-3, 50e-3, 400), np.linspace(-19e-3, 19e-3, 256)),
        1.5,
    ),
    "4 diverging waves, 64 elements, a sector of 500 x 160": Case(
        echoes.array_m(64, 0.15e-3),
        TILTS,
        -5e-3 * (np.sin(TILTS) + 1j * np.cos(TILTS)),
        Grid.of(np.linspace(5e-3, 65e-3, 500), np.radians(np.linspace(-40, 40, 160)), (0.0, 0.0)),
        0.0,
    ),
}


def pymust_of(case, iq):
    import pymust

    probe = pymust.utils.Param()
    probe.fs, probe.fc, probe.c, probe.fnumber = SAMPLING_HZ, CENTRE_HZ, SPEED_M_S, case.f_number
    probe.Nelements, probe.pitch = len(case.elements_m), float(np.diff(case.elements_m.real).mean())
    x_m, z_m = case.grid.positions_m()
    matrices = [
        pymust.dasmtx(samples, x_m, z_m, delays_s[None], probe).astype(np.complex64).tocsr()
        for samples, delays_s in zip(iq, case.delays_s, strict=True)
    ]
    vectors = [samples.ravel("F") for samples in iq]
    return lambda: sum(map(operator.matmul, matrices, vectors)).reshape(x_m.shape, order="F")


def ultraspy_of(case, iq):
    from ultraspy.beamformers.das import DelayAndSum
    from ultraspy.scan import GridScan, PolarScan

    transmits, _, elements = iq.shape
    positions = np.zeros((3, transmits, elements))
    positions[0] = case.elements_m.real
    flat = np.zeros((transmits, elements))
    setup = {"sampling_freq": SAMPLING_HZ, "central_freq": CENTRE_HZ, "sound_speed": SPEED_M_S, "t0": 0}
    setup |= {"emitted_probe": positions, "received_probe": positions, "emitted_thetas": flat, "received_thetas": flat}
    setup |= {"transmissions_idx": list(range(transmits)), "delays": case.delays_s, "f_number": case.f_number}
    beamformer = DelayAndSum(is_iq=True, on_gpu=False)
    for name, value in setup.items():
        beamformer.update_setup(name, value)
    beamformer.update_option("emitted_aperture", False)
    rows_m, columns = np.array(case.grid.rows_m), np.array(case.grid.columns)
    scan = PolarScan(rows_m, columns, on_gpu=False) if case.grid.apex_m else GridScan(columns, rows_m, on_gpu=False)
    data = np.ascontiguousarray(iq.swapaxes(1, 2))
    return lambda: beamformer.beamform(data, scan).T


def vbeam_of(case, iq):
    import jax
    from vbeam.fastmath import backend_manager

    backend_manager.active_backend = "jax"
    from spekk import Spec
    from vbeam import apodization, scan, wavefront
    from vbeam.beamformers import get_das_beamformer
    from vbeam.core import ElementGeometry, WaveData
    from vbeam.data_importers import SignalForPointSetup
    from vbeam.interpolation import FastInterpLinspace

    array = jax.numpy.asarray
    x_m, zeros = case.elements_m.real, np.zeros(len(case.elements_m))
    rows_m, columns = array(case.grid.rows_m), array(case.grid.columns)
    is_plane = case.sources_m is None
    sources_m = case.angles_rad * 0j if is_plane else case.sources_m
    if is_plane:  # vbeam's time 0 is when a wave crosses the origin.
        crossings_s = case.delays_s.mean(1)
        window = apodization.PlaneWaveReceiveApodization(apodization.Rectangular(), case.f_number)
    else:
        crossings_s = (abs(sources_m) - abs(case.elements_m - sources_m[:, None]).min(1)) / SPEED_M_S
        window = apodization.NoApodization()
    waves = {"azimuth": case.angles_rad, "elevation": 0 * case.angles_rad, "t0": -crossings_s}
    waves["source"] = np.stack([sources_m.real, 0 * sources_m.real, sources_m.imag], 1)
    axes = {"signal": ["transmits", "receivers", "signal_time"], "receiver": ["receivers"], "wave_data": ["transmits"]}
    setup = SignalForPointSetup(
        sender=ElementGeometry(array([0.0, 0.0, 0.0]), 0.0, 0.0),
        point_position=None,
        receiver=ElementGeometry(array(np.stack([x_m, zeros, zeros], 1)), array(zeros), array(zeros)),
        signal=array(iq.swapaxes(1, 2)),
        transmitted_wavefront=wavefront.PlaneWavefront() if is_plane else wavefront.FocusedSphericalWavefront(),
        reflected_wavefront=wavefront.ReflectedWavefront(),
        speed_of_sound=SPEED_M_S,
        wave_data=WaveData(**{name: array(values) for name, values in waves.items()}),
        interpolate=FastInterpLinspace(0.0, 1 / SAMPLING_HZ, iq.shape[1]),
        modulation_frequency=CENTRE_HZ,
        apodization=window,
        spec=Spec(axes | {"point_position": ["points"]}),
        scan=scan.linear_scan(columns, rows_m) if is_plane else scan.sector_scan(columns, rows_m),
    )
    plain = {"compensate_for_apodization_overlap": False, "log_compress": False, "scan_convert": False}
    compiled, data = jax.jit(get_das_beamformer(setup, **plain)), setup.data
    return lambda: np.asarray(compiled(**data)).T


RIVALS = {"PyMUST": pymust_of, "ultraspy": ultraspy_of, "vbeam": vbeam_of}


def timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def compare(case, rivals, rounds, engine):
    depth_m = case.grid.rows_m[-1]
    scene = echoes.speckle(count=300, width_m=0.6 * depth_m, depth_m=depth_m)
    scan = echoes.plain_form(case.elements_m, case.delays_s, 1.05 * depth_m, is_iq=True, **scene)
    iq = scan.pop("channels")
    rf = (iq * np.exp(2j * np.pi * scan.pop("demodulation_hz") / SAMPLING_HZ * np.arange(iq.shape[1]))[:, None]).real
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "scan.npz", **scan, channels=(rf * 3e4 / abs(rf).max()).astype(np.int16))
        with open_channels(path, options=ChannelOptions(grid=case.grid, f_number=case.f_number)) as frames:
            frame = frames[0]
    makers = {"ours": lambda *_: lambda: beamform(frame).iq.mean(0)} | {name: RIVALS[name] for name in rivals}
    makers[END_TO_END] = lambda *_: lambda: engine(frame).bmode
    calls, images, first_s = {}, {}, {}
    for name, make in makers.items():
        calls[name], set_up_s = timed(lambda make=make: make(case, iq))
        images[name], first_call_s = timed(calls[name])
        first_s[name] = set_up_s + first_call_s
    ours = abs(images["ours"]).ravel()
    likeness = {name: round(np.corrcoef(abs(images[name]).ravel(), ours)[0, 1], 3) for name in rivals}
    seconds = {name: [] for name in calls}
    for _ in range(rounds):  # They take turns, so that a busy moment slows all of them.
        for name, call in calls.items():
            seconds[name] += [timed(call)[1] for _ in range(1 if first_s[name] > 2 else 10)]
    return [
        {
            "": name,
            "First image (s)": round(first_s[name], 2),
            "A frame (ms)": round(1e3 * np.median(seconds[name]), 1),
            "Times ours": round(np.median(seconds[name]) / np.median(seconds["ours"]), 1),
            "Envelope's correlation": likeness.get(name),
        }
        for name in calls
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with load("a2a", "cpu") as engine:
        for name, case in CASES.items():
            print(f"\n{name}\n{tabulate(compare(case, arguments.rivals, arguments.rounds, engine), 'keys', 'github')}")


if __name__ == "__main__":
    main()
