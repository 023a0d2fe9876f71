"""The paper's phantoms in water, some harder ones, and one of tissue. Each fills a square of WIDTH_MM."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Points = NDArray[Any]  # x + iz, in mm unless a name says otherwise
WIDTH_MM = 64
TOP_MM = 26
CENTRE = 60j
WATER = 0.003  # the amplitude of the sparse scatterers in water, relative to the inclusion's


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


def _tissue(at: Points) -> Phantom:
    """Return fat and muscle over an organ with two cysts, two wires, and lesions of -9, -15 and +9 dB.

    The signal region lies between the large cyst and the -9 dB lesion, so that all three are at one depth.
    """
    depth = at.imag + 0.9 * np.sin(at.real / 9 + 1)
    fascia = (abs(depth - 32) < 0.5) | (abs(depth + at.real / 25 - 39) < 0.5)
    cyst, small_cyst = abs(at + 17 - 54j) < 7, abs(at - 80j) < 4
    faint, fainter, bright = abs(at - 17 - 54j) < 7, abs(at + 17 - 74j) < 6, abs(at - 17 - 74j) < 6
    level_db = np.select(
        [fascia, depth < 32, depth + at.real / 25 < 39, faint, fainter, bright], [9, -8, -3, -9, -15, 9], 0
    )
    wires = (44j, 68j)
    regions = {"signal": abs(at - 54j) < 7, "noise": cyst, "faint": faint, "wire": abs(at - wires[1]) < 4}
    return Phantom(np.where(cyst | small_cyst, WATER, 10 ** (level_db / 20)), regions, wires)


class Scene(NamedTuple):
    """A phantom, and the medium that it is made of."""

    phantom: Callable[[Points], Phantom]
    attenuation_db_cm_mhz: float = 0
    scatterers_per_mm2: int = 3
    has_equal_scatterers: bool = False  # Equal magnitudes give Rayleigh speckle from a third as many as Gaussian ones.
    margin_mm: int = 2  # The scatterers extend this far beyond each side of the image.
    wire_strength: float = 12  # relative to the RMS of the scatterers whose amplitude is 1

    def scatterers(self, rng: np.random.Generator) -> tuple[Points, NDArray[np.float64]]:
        """Draw the scatterers' positions and strengths. Water has a tenth as many, and the wires come last."""
        count = self.scatterers_per_mm2 * (WIDTH_MM + 2 * self.margin_mm) ** 2
        across, down = rng.uniform(-self.margin_mm, WIDTH_MM + self.margin_mm, (2, count))
        at = across - WIDTH_MM / 2 + 1j * (TOP_MM + down)
        amplitude, _, wires = self.phantom(at)
        kept = (amplitude > WATER) | (rng.random(count) < 0.1)
        strength = amplitude * (rng.choice([-1, 1], count) if self.has_equal_scatterers else rng.normal(size=count))
        return np.r_[at[kept], wires], np.r_[strength[kept], [self.wire_strength] * len(wires)]


SCENES = {
    "circle": Scene(_circle),
    "star": Scene(_star),
    "lesions": Scene(_lesions),
    "cysts": Scene(_cysts),
    "wires": Scene(_wires),
    "tissue": Scene(
        _tissue,
        attenuation_db_cm_mhz=0.5,
        scatterers_per_mm2=16,
        has_equal_scatterers=True,
        margin_mm=6,
        wire_strength=35,
    ),
}
