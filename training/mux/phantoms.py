"""Procedural pelvis phantoms: sagittal speed-of-sound maps in the style of segmented CT and MRI."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, map_coordinates

from usct_edge.runtime.geometry import FASTEST_M_S, SLOWEST_M_S, Geometry

Field = NDArray[np.float64]

FAT, MUSCLE, URINE, OUTSIDE, BONE = 1440.0, 1588.0, 1538.0, 1400.0, 3514.0
DEPTH = 150.0  # Anatomy is drawn in mm for this distance between the probes, and scaled to any other.


class Sketch:
    """Random shapes over the map. `z` runs from the rectal probe and `x` from the centre line."""

    def __init__(self, geometry: Geometry, rng: np.random.Generator) -> None:
        self.rng = rng
        self.pixel = DEPTH / (geometry.rows - 1)
        self.half_width = self.pixel * (geometry.columns - 1) / 2
        self.z, self.x = np.meshgrid(
            np.linspace(0, DEPTH, geometry.rows),
            np.linspace(-self.half_width, self.half_width, geometry.columns),
            indexing="ij",
        )
        if rng.random() < 0.8:
            # Segmented anatomy is stair-stepped on its scanner's voxels, and the steps scatter.
            angle, slice_mm, voxel_mm = rng.uniform(0, np.pi), rng.uniform(0.8, 3.5), rng.uniform(0.6, 1.5)
            along, across = self.axes(0, 0, angle)
            along, across = np.round(along / slice_mm) * slice_mm, np.round(across / voxel_mm) * voxel_mm
            self.x = along * np.cos(angle) - across * np.sin(angle)
            self.z = along * np.sin(angle) + across * np.cos(angle)

    def axes(self, z: float, x: float, angle: float) -> tuple[Field, Field]:
        """Coordinates along and across a line through (z, x), tilted by `angle` from the horizontal."""
        dz, dx = self.z - z, self.x - x
        return dx * np.cos(angle) + dz * np.sin(angle), dz * np.cos(angle) - dx * np.sin(angle)

    def noise(self, grain: float, stretch: float = 1.0) -> Field:
        """A smooth field of unit variance, with blobs about `grain` wide and `stretch` times as long."""
        along, across = self.axes(0, 0, self.rng.uniform(0, np.pi))
        cells = gaussian_filter(self.rng.normal(size=(128, 128)), 1.5, mode="wrap")
        where = [along * 4 / (grain * stretch), across * 4 / grain]
        return map_coordinates(cells / cells.std(), where, order=1, mode="grid-wrap")

    def organ(self, z: float, x: float, long: float, short: float, angle: float) -> Field:
        """About how far each pixel lies outside a lumpy ellipse with these half-axes; negative inside."""
        along, across = self.axes(z, x, angle)
        taper = np.exp(self.rng.uniform(-0.4, 0.4) * np.clip(along / long, -1, 1))
        lumps = self.rng.uniform(0, 0.12) * self.noise(1.2 * short)
        return (np.hypot(along / long, across / (short * taper)) - 1 + lumps) * short

    def curve(self, z: float, x: float, angle: float) -> tuple[Field, Field]:
        """Coordinates along and across a gently bent line."""
        along, across = self.axes(z, x, angle)
        return along, across + self.rng.normal(0, 0.004) * along**2 + self.rng.uniform(0, 1.5) * self.noise(30)

    def somewhere(self, top: float, bottom: float, reach: float = 1.0) -> tuple[float, float]:
        return self.rng.uniform(top, bottom), self.rng.uniform(-reach, reach) * self.half_width


def pelvis(geometry: Geometry, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a (rows, columns) map in m/s, either way up."""
    sketch = Sketch(geometry, rng)
    # Half the phantoms vary each tissue, so that a model measures speed and does not just name tissues.
    spread = rng.choice([0.0, 1.0])
    fat, muscle, urine = np.array([FAT, MUSCLE, URINE]) + spread * rng.normal(0, [14, 14, 10])
    sos = np.where(_muscles(sketch), muscle, fat)
    _bladder(sketch, sos, urine, muscle)
    _prostate(sketch, sos, muscle)
    for _ in range(rng.poisson(0.4)):
        mass = sketch.organ(*sketch.somewhere(0, DEPTH), rng.uniform(3, 18), rng.uniform(3, 18), rng.uniform(0, np.pi))
        sos[mass < 0] = rng.uniform(1420, 1680)
    bone = _bones(sketch, sos, muscle)
    if rng.random() < 0.45:
        _, beyond = sketch.curve(DEPTH - rng.uniform(-6, 25), 0, rng.normal(0, 0.3))
        sos[beyond > -rng.choice([0, rng.uniform(1, 3)])] = muscle
        sos[beyond > 0] = rng.choice([OUTSIDE, rng.uniform(1400, 1540)])
    sos += spread * rng.uniform(0, 6) * sketch.noise(rng.uniform(4, 40))
    sos = gaussian_filter(sos, rng.uniform(0.1, 0.5) / sketch.pixel, mode="nearest")
    sos[bone] = BONE - spread * rng.uniform(0, 900)
    if rng.random() < 0.5:
        sos = sos[::-1]
    return np.clip(sos, SLOWEST_M_S, FASTEST_M_S).astype(np.float32)


def _muscles(sketch: Sketch) -> NDArray[np.bool_]:
    """Where there is muscle among the fat: bundles and specks, the rectal wall, and thin sheets."""
    rng = sketch.rng
    pelvic_floor = rng.uniform(0, 2.8) / (1 + np.exp((sketch.z - rng.uniform(15, 70)) / 10))
    bulk = sketch.noise(rng.uniform(14, 45), rng.uniform(1, 3))
    detail = rng.uniform(0.1, 0.8) * sketch.noise(rng.uniform(3, 10), rng.uniform(1, 3))
    muscle = bulk + detail + pelvic_floor > rng.uniform(0, 2.4)
    if rng.random() < 0.7:
        muscle |= sketch.curve(rng.uniform(2, 10), 0, rng.normal(0, 0.15))[1] < 0
    for _ in range(rng.poisson(2)):
        along, across = sketch.curve(*sketch.somewhere(40, DEPTH), rng.normal(0, 0.7))
        half_thickness = np.exp(rng.uniform(-0.5, 1.6)) * (1 + 0.3 * sketch.noise(15))
        muscle |= (abs(across) < half_thickness) & (abs(along) < rng.uniform(6, 70))
    specks = sketch.noise(rng.uniform(2.5, 7), rng.uniform(1, 2.5)) + 0.6 * sketch.noise(30)
    return muscle ^ (specks > rng.uniform(2.0, 4.0))


def _bladder(sketch: Sketch, sos: Field, urine: float, muscle: float) -> None:
    rng = sketch.rng
    if rng.random() < 0.8:
        size = rng.uniform(18, 60), rng.uniform(12, 38)
        outside = sketch.organ(*sketch.somewhere(45, 95, 1.1), *size, rng.normal(np.pi / 2, 0.7))
        sos[outside < rng.uniform(-0.5, 3) + rng.uniform(0, 1.2) * sketch.noise(25)] = muscle
        sos[outside < 0] = urine


def _prostate(sketch: Sketch, sos: Field, muscle: float) -> None:
    rng = sketch.rng
    if rng.random() < 0.1:
        return
    long, short = rng.uniform(14, 30), rng.uniform(11, 24)
    z, x = sketch.somewhere(short + 1, short + 14, 0.7)
    outside = sketch.organ(z, x, long, short, rng.normal(0, 0.6))
    gland = rng.normal(1560, 9) + rng.uniform(2, 9) * sketch.noise(rng.uniform(6, 20))
    gland += rng.uniform(1, 6) * sketch.noise(rng.uniform(1.5, 4))
    for _ in range(rng.poisson(1)):
        centre = z + rng.normal(0, short / 2), x + rng.normal(0, long / 2)
        lesion = sketch.organ(*centre, rng.uniform(2, 7), rng.uniform(2, 7), 0)
        gland += rng.uniform(15, 90) * np.clip(-lesion, 0, 1)
    sos[outside < rng.uniform(0, 3)] = muscle
    sos[outside < 0] = np.clip(gland, 1535, 1680)[outside < 0]
    if rng.random() < 0.4:
        patch = np.exp(-(((sketch.z - rng.uniform(2, 9)) / rng.uniform(1.5, 4)) ** 2))
        sos += patch * (sos > 1520) * rng.uniform(10, 45) * np.maximum(sketch.noise(6, 2), 0)


def _bones(sketch: Sketch, sos: Field, muscle: float) -> NDArray[np.bool_]:
    """Paint the muscle around any bones, and return where the bones are."""
    rng = sketch.rng
    bone = np.zeros(sos.shape, bool)
    for _ in range(rng.choice(3, p=[0.55, 0.37, 0.08])):
        z, x = sketch.somewhere(35, 120, 1.3)
        outside = sketch.organ(z, x, rng.uniform(8, 26), rng.uniform(4, 12), rng.normal(np.pi / 2, 0.7))
        sos[outside < rng.uniform(-1, 5) + 2 * sketch.noise(15)] = muscle
        bone |= (outside < 0) & (outside > rng.choice([-np.inf, -rng.uniform(1.5, 4)], p=[0.8, 0.2]))
    return bone
