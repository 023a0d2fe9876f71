"""The paper's phantoms and some harder ones, imaged by a P4-2 array with diverging waves. PyMUST simulates the RF."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt
from tqdm import trange

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.discovery import CLEAN

Points = NDArray[Any]  # x + iz, in mm
FREQUENCY_HZ = 2.5e6
PITCH_M = 0.32e-3
ELEMENTS = 64
SPEED_M_S = 1540.0
SOURCE_Z_M = -1.28e-3
WIDTH_MM = 64
TOP_MM = 26
SCATTERERS_PER_MM2 = 3
CENTRE = 60j
WATER = 0.003  # the amplitude of the sparse scatterers in water, relative to the inclusion's
CLEAR_MM = 2.0  # the margin between an edge and the scored regions


class Phantom(NamedTuple):
    """A phantom sampled at given points: its scattering amplitude, its region masks, and its wire positions in mm."""

    amplitude: NDArray[np.float64]
    regions: dict[str, NDArray[np.bool_]]
    wires: tuple[complex, ...] = ()


def _circle(at: Points) -> Phantom:
    inside = abs(at - CENTRE) < 15
    return Phantom(np.where(inside, 1, WATER), {"signal": inside, "noise": ~inside})


def _star(at: Points) -> Phantom:
    """Return a star with five straight-sided points."""
    angle = abs((np.angle((at - CENTRE) * 1j) + np.pi / 5) % (2 * np.pi / 5) - np.pi / 5)
    inside = abs(at - CENTRE) * np.sin(angle + 0.42) < 22 * np.sin(0.42)
    return Phantom(np.where(inside, 1, WATER), {"signal": inside, "noise": ~inside})


def _lesions(at: Points) -> Phantom:
    """Return a bright disc and two lesions, which are 12 dB and 18 dB weaker than the disc."""
    bright, faint, fainter = abs(at - 68j) < 13, abs(at + 13 - 42j) < 6, abs(at - 13 - 42j) < 6
    amplitude = np.select([bright, faint, fainter], [1, 0.25, 0.125], WATER)
    return Phantom(amplitude, {"signal": bright, "noise": amplitude == WATER, "faint": faint})


def _cysts(at: Points) -> Phantom:
    large, small = abs(at + 10 - 58j) < 9, (abs(at - 12 - 46j) < 3) | (abs(at - 12 - 66j) < 5)
    return Phantom(
        np.where(large | small, WATER, 1), {"signal": ~(large | small) & (abs(at - CENTRE) < 22), "noise": large}
    )


def _wires(at: Points) -> Phantom:
    """Return three wires and a disc. The disc is the signal region, which sets the noise level."""
    disc = abs(at - 14 - CENTRE) < 10
    wires = (-12 + 40j, -12 + 60j, -12 + 80j)
    wire_distance = np.min([abs(at - wire) for wire in wires], 0)
    regions = {"signal": disc, "noise": ~disc & (wire_distance > 8), "wire": abs(at - wires[1]) < 5}
    return Phantom(np.where(disc, 1, WATER), regions, wires)


PHANTOMS: dict[str, Callable[[Points], Phantom]] = {
    "circle": _circle,
    "star": _star,
    "lesions": _lesions,
    "cysts": _cysts,
    "wires": _wires,
}


class Scan:
    """One phantom's channel data, which can be beamformed with any amount of noise."""

    def __init__(self, phantom: str, apertures: int, size: int, seed: int) -> None:
        import pymust

        if np.lib.NumpyVersion(np.__version__) < "2.0.0":
            raise UsctError(f"PyMUST needs NumPy 2, and this is {np.__version__}. Run: pip install 'numpy>=2'")
        self.rng = np.random.default_rng(seed)
        axis = (np.arange(size) + 0.5) * WIDTH_MM / size
        self.grid = Grid.of((TOP_MM + axis) / 1e3, (axis - WIDTH_MM / 2) / 1e3)
        x_m, z_m = self.grid.positions_m()
        self.regions = {
            f"roi_{name}": region if name == "wire" else distance_transform_edt(region) * WIDTH_MM / size > CLEAR_MM
            for name, region in PHANTOMS[phantom](1e3 * (x_m + 1j * z_m)).regions.items()
        }
        across, down = self.rng.uniform(-2, WIDTH_MM + 2, (2, SCATTERERS_PER_MM2 * (WIDTH_MM + 4) ** 2))
        at = across - WIDTH_MM / 2 + 1j * (TOP_MM + down)
        amplitude, _, wires = PHANTOMS[phantom](at)
        kept = (amplitude > WATER) | (self.rng.random(len(at)) < 0.1)
        strength = np.r_[(amplitude * self.rng.normal(size=len(at)))[kept], [12] * len(wires)]
        at = np.r_[at[kept], wires] / 1e3

        self.probe = pymust.getparam("P4-2v")
        self.probe.fc = FREQUENCY_HZ
        self.probe.fs = 4 * FREQUENCY_HZ
        self.probe.c = SPEED_M_S
        self.probe.pitch, self.probe.width = PITCH_M, PITCH_M - self.probe.kerf
        self.elements_m = (np.arange(ELEMENTS) - (ELEMENTS - 1) / 2) * PITCH_M
        self.sources, self.channels = [], []
        for group in np.array_split(np.arange(ELEMENTS), apertures):
            source_m = self.elements_m[group].mean()
            delays = np.full((1, ELEMENTS), np.nan)  # A NaN delay switches an element off.
            delays[0, group] = (np.hypot(self.elements_m[group] - source_m, SOURCE_Z_M) + SOURCE_Z_M) / SPEED_M_S
            probe = copy.deepcopy(self.probe)  # PyMUST would leave those elements off in the original.
            self.sources.append(source_m)
            self.channels.append(pymust.simus(at.real[None], at.imag[None], strength[None], delays, probe)[0])
        self.clean = self._beamformed(self.channels)

    def noisy(self, snr_db: float) -> NDArray[np.complex64]:
        """Return the IQ (N, H, W) with fresh noise, which is added to the channels before beamforming.

        `snr_db` is the SNR in one sub-aperture's image, over the signal region.
        """
        noise = self._beamformed([self.rng.normal(size=channels.shape) for channels in self.channels])
        signal_power, noise_power = (np.mean(abs(iq[:, self.regions["roi_signal"]]) ** 2) for iq in (self.clean, noise))
        return self.clean + noise * np.float32(np.sqrt(signal_power / noise_power) * 10 ** (-snr_db / 20))

    def as_arrays(self, snr_db: float, frames: int) -> dict[str, Any]:
        """Return the arrays of a scene file by name: the noisy IQ, the noise-free IQ, the grid and the regions.

        The noisy IQ is (frames, N, H, W), or (N, H, W) for a single frame.
        """
        iq = np.stack([self.noisy(snr_db) for _ in trange(frames, unit="frame", leave=False, disable=None)])
        return {"iq": iq[0] if frames == 1 else iq, CLEAN: self.clean, **self.grid.as_arrays(), **self.regions}

    def _beamformed(self, transmits: list[NDArray[np.float64]]) -> NDArray[np.complex64]:
        """Beamform each transmit's RF (samples, ELEMENTS) by baseband delay-and-sum, and return IQ (N, H, W).

        PyMUST's own beamformer builds a sparse matrix of gigabytes for a large frame.
        """
        import pymust

        x_m, z_m = (at.astype(np.float32) for at in self.grid.positions_m())
        receive_m = np.hypot(x_m - self.elements_m[:, None, None].astype(np.float32), z_m)
        wavenumber = np.float32(2 * np.pi * FREQUENCY_HZ / SPEED_M_S)
        focus = np.exp(1j * wavenumber * (receive_m - np.hypot(x_m, z_m)))
        images = []
        for source_m, rf in zip(self.sources, transmits, strict=True):
            iq = pymust.rf2iq(rf, self.probe.fs, FREQUENCY_HZ, self.probe.bandwidth)
            transmit_m = np.hypot(x_m - source_m, z_m - SOURCE_Z_M) + SOURCE_Z_M
            travelled_m = np.arange(len(iq)) * SPEED_M_S / self.probe.fs
            image = sum(
                np.interp(transmit_m + receive_m[n], travelled_m, iq[:, n], right=0) * focus[n] for n in range(ELEMENTS)
            )
            images.append(image * np.exp(1j * wavenumber * (transmit_m - np.hypot(x_m, z_m))))
        return np.array(images, np.complex64)
