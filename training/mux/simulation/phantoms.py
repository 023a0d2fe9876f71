"""Procedural speed-of-sound maps: sagittal pelvises, gels and water, and abstract patchworks.

A tissue's shape does not give away its speed, so a model has to measure it. The rectal probe lies on the first row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.simulation.sketch import DEPTH, Field, Sketch

BONE_M_S = 3514.0
SOFT_RANGE_M_S = 1360.0, 1735.0


class Tissues(NamedTuple):
    """The speed of sound of each tissue, in m/s. The defaults are OpenPros's."""

    fat: float = 1440.0
    muscle: float = 1588.0
    urine: float = 1538.0
    gland: float = 1560.0
    outside: float = 1400.0


def phantom(geometry: Geometry, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a random pelvis, gel or patchwork, as a (rows, columns) map in m/s."""
    kinds = pelvis, gel, patchwork
    return kinds[rng.choice(len(kinds), p=[0.78, 0.11, 0.11])](geometry, rng)


def pelvis(geometry: Geometry, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a (rows, columns) map in m/s of fat, muscle, bladder, prostate, lesions and, in about 1 in 3, bone."""
    smooth = Sketch(geometry, rng)
    sketch = smooth.on_voxels() if rng.random() < 0.8 else smooth
    tissues = _tissues(rng)
    sos = np.where(_muscles(sketch), tissues.muscle, tissues.fat)
    _bladder(sketch, sos, tissues)
    on_gland = _prostate(sketch, smooth, sos, tissues)
    _rectal_wall(sketch, smooth, sos, tissues)
    for _ in range(rng.poisson(0.3)):
        mass = sketch.organ(*sketch.somewhere(0, DEPTH), rng.uniform(3, 18), rng.uniform(3, 18), rng.uniform(0, np.pi))
        sos[mass < 0] = rng.uniform(1420, 1680)
    bone = _bones(sketch, sos, tissues)
    if rng.random() < 0.5:
        _, beyond = sketch.curve(DEPTH - rng.uniform(-6, 25), 0, rng.normal(0, 0.4))
        sos[beyond > -rng.choice([0, rng.uniform(1, 3)])] = tissues.muscle
        sos[beyond > 0] = rng.choice([tissues.outside, rng.uniform(1400, 1540)], p=[0.6, 0.4])
    if rng.random() < 0.25:
        sos += rng.uniform(0, 8) * smooth.noise(rng.uniform(4, 40))
    if rng.random() < 0.8:
        _lesions(smooth, sos, on_gland)
    return _finish_map(smooth, sos, bone)


def gel(geometry: Geometry, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a (rows, columns) map in m/s of plain water, or of a gel with inclusions that may stand in water."""
    sketch = Sketch(geometry, rng)
    sos = np.full(sketch.z.shape, rng.uniform(1440, 1610))
    if rng.random() < 0.18:
        return sos.astype(np.float32)
    for depth, side in ((rng.uniform(1, 20), -1), (DEPTH - rng.uniform(1, 30), 1)):
        if rng.random() < 0.2:
            sos[side * sketch.axes(depth, 0, rng.normal(0, 0.1))[1] > 0] = rng.uniform(1460, 1540)
    for _ in range(rng.poisson(1.5)):
        radius = rng.uniform(2.5, 14)
        inside = sketch.organ(*sketch.somewhere(radius, DEPTH - radius, 0.8), radius, radius, 0, lumps=0) < 0
        sos[inside] += rng.choice([-1, 1]) * rng.uniform(15, 110)
    if rng.random() < 0.7:
        _lesions(sketch, sos, [])
    return _finish_map(sketch, sos)


def patchwork(geometry: Geometry, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a (rows, columns) map in m/s of layers, blobs and gradients of any plausible speed."""
    smooth = Sketch(geometry, rng)
    sketch = smooth.on_voxels() if rng.random() < 0.4 else smooth
    middle, spread = rng.uniform(1480, 1580), rng.uniform(20, 70)
    sos = np.full(sketch.z.shape, rng.normal(middle, spread))
    for depth in np.sort(rng.uniform(0, DEPTH, rng.poisson(3))):
        sos[sketch.curve(depth, 0, rng.normal(0, 0.4))[1] > 0] = rng.normal(middle, spread)
    for _ in range(rng.poisson(2.5)):
        blobs = sketch.noise(sketch.log_uniform(8, 50), rng.uniform(1, 3)) > rng.uniform(0.5, 2)
        sos[blobs] = rng.normal(middle, spread)
    sos += rng.choice([0, rng.uniform(0, 25)]) * smooth.noise(sketch.log_uniform(8, 80))
    _lesions(smooth, sos, [])
    return _finish_map(smooth, sos)


def _finish_map(sketch: Sketch, sos: Field, bone: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
    """Clip and blur the soft tissue, add the bone, and return the map in FP32."""
    rng = sketch.rng
    sos = gaussian_filter(sos.clip(*SOFT_RANGE_M_S), rng.uniform(0.1, 0.55) / sketch.pixel, mode="nearest")
    if bone is not None:
        sos[bone] = BONE_M_S - rng.choice([0, rng.uniform(0, 900)])
    return sos.astype(np.float32)


def _tissues(rng: np.random.Generator) -> Tissues:
    """Draw the textbook speeds, or speeds near them, or any speeds at all."""
    usual = np.array(Tissues(gland=rng.normal(1560, 8)))
    draws = (
        usual,
        usual + rng.normal(0, 12, len(usual)),
        rng.normal(1530, 20) + (usual - 1530) * rng.uniform(0.3, 1.3) + rng.normal(0, 15, len(usual)),
        rng.uniform(1420, 1640, len(usual)),
    )
    return Tissues(*draws[rng.choice(len(draws), p=[0.52, 0.24, 0.16, 0.08])])


def _muscles(sketch: Sketch) -> NDArray[np.bool_]:
    """Return where there is muscle among the fat: bundles, oblique slabs, thin sheets, marbling and specks."""
    rng = sketch.rng
    pelvic_floor = rng.uniform(0, 2.6) / (1 + np.exp((sketch.z - rng.uniform(15, 70)) / 10))
    bulk = sketch.noise(rng.uniform(14, 45), rng.uniform(1, 3))
    detail = rng.uniform(0.1, 0.8) * sketch.noise(rng.uniform(3, 10), rng.uniform(1, 3))
    muscle = bulk + detail + pelvic_floor > rng.uniform(-0.2, 2.4)
    # The abdominal wall lies across the slices of an axial scan, whatever the angle of the probes.
    wall_angle = (sketch.slice_angle % np.pi) - np.pi / 2
    for _ in range(rng.poisson(2.2)):
        angle = rng.normal(wall_angle, 0.25) if rng.random() < 0.5 else rng.normal(0, 0.7)
        along, across = sketch.curve(*sketch.somewhere(40, DEPTH), angle)
        half_thickness = sketch.log_uniform(0.6, rng.choice([5, 24])) * (1 + 0.25 * sketch.noise(20))
        muscle |= (abs(across) < half_thickness) & (abs(along) < rng.uniform(8, 90))
    for _ in range(rng.poisson(0.9)):
        direction = sketch.slice_angle if rng.random() < 0.6 else None
        fibres = sketch.noise(rng.uniform(2.5, 8), rng.uniform(1.5, 6), direction)
        patch = sketch.organ(*sketch.somewhere(0, DEPTH), rng.uniform(15, 50), rng.uniform(10, 30), rng.uniform(0, 3))
        muscle = np.where(patch < 0, fibres > rng.uniform(-1, 0.8), muscle)
    specks = sketch.noise(rng.uniform(2.5, 7), rng.uniform(1, 2.5)) + 0.6 * sketch.noise(30)
    return muscle ^ (specks > rng.uniform(2.0, 4.2))


def _bladder(sketch: Sketch, sos: Field, tissues: Tissues) -> None:
    rng = sketch.rng
    if rng.random() < 0.85:
        long = rng.uniform(18, 60)
        short = min(long, sketch.log_uniform(8, 42))
        outside = sketch.organ(*sketch.somewhere(35, 90, 1.1), long, short, rng.normal(np.pi / 2, 0.7))
        sos[outside < rng.uniform(-1.5, 3) + rng.uniform(0, 1.2) * sketch.noise(25)] = tissues.muscle
        sos[outside < 0] = tissues.urine


def _prostate(sketch: Sketch, smooth: Sketch, sos: Field, tissues: Tissues) -> list[tuple[float, float, float]]:
    """Paint a textured gland, and return some (z, x, angle) in it and along its border, for lesions."""
    rng = sketch.rng
    if rng.random() < 0.1:
        return []
    long = rng.uniform(14, 30)
    short = rng.uniform(10, 24)
    angle = rng.normal(0, 0.6)
    z, x = sketch.somewhere(short, short + 12, 0.8)
    outside = sketch.organ(z, x, long, short, angle)
    gland = tissues.gland + rng.uniform(2, 9) * smooth.noise(rng.uniform(6, 20))
    gland += rng.uniform(1, 7) * smooth.noise(rng.uniform(1.5, 4), rng.uniform(1, 4))
    sos[outside < rng.uniform(0, 4) + rng.uniform(0, 1.5) * sketch.noise(15)] = tissues.muscle
    # The gland's edge is sharp in some scans, and fades into its capsule in others.
    sos += (gland - sos) * np.clip(-outside / sketch.log_uniform(0.2, 4), 0, 1)
    places = []
    for turn, reach in zip(rng.uniform(0, 2 * np.pi, 4), rng.uniform(0.2, 1.6, 4).clip(max=1), strict=True):
        place = (reach * long * np.cos(turn) + 1j * reach * short * np.sin(turn)) * np.exp(1j * angle)
        places.append((z + place.imag, x + place.real, angle + turn + np.pi / 2))
    return places


def _rectal_wall(sketch: Sketch, smooth: Sketch, sos: Field, tissues: Tissues) -> None:
    """Paint what may lie against the probe: a wall of muscle, a broken line of fat, and coupling gel."""
    rng = sketch.rng
    if rng.random() < 0.55:
        sos[sketch.curve(rng.uniform(2, 9), 0, rng.normal(0, 0.15))[1] < 0] = tissues.muscle
    if rng.random() < 0.5:
        across = sketch.curve(rng.uniform(1, 9), 0, rng.normal(0, 0.15))[1]
        sos[abs(across) < rng.uniform(0, 1.3) + rng.uniform(0.3, 1.2) * sketch.noise(rng.uniform(4, 20))] = tissues.fat
    if rng.random() < 0.65:
        across = smooth.curve(rng.uniform(0, 4.5), 0, rng.normal(0, 0.06))[1]
        layer = rng.normal(1525, 15) + rng.uniform(0, 8) * smooth.noise(12)
        sos += (layer - sos) * np.clip(0.5 - across / smooth.log_uniform(0.4, 3), 0, 1)


def _lesions(sketch: Sketch, sos: Field, on_gland: list[tuple[float, float, float]]) -> None:
    """Add lesions of either sign and any shape, on borders too. Most lie near the rectal probe."""
    rng = sketch.rng
    places = on_gland[: rng.poisson(0.9)]
    for top, bottom, mean in ((2, 50, 1.9), (50, DEPTH, 0.9)):
        places += [(*sketch.somewhere(top, bottom, 0.95), rng.normal(0, 0.7)) for _ in range(rng.poisson(mean))]
    for z, x, angle in places:
        short = sketch.log_uniform(1.2, 8)
        long = min(15.0, short * sketch.log_uniform(1, max(1.6, 11 / short)))
        outside = sketch.organ(z, x, long, short, angle + rng.normal(0, 0.2), rng.choice([0, 0.12, 0.35]))
        share = np.clip(0.5 - outside / sketch.log_uniform(0.2, 2.5), 0, 1)
        contrast = rng.choice([-1, 1], p=[0.4, 0.6]) * rng.uniform(15, 105)
        if rng.random() < 0.2:
            share *= 1 + 0.15 * sketch.noise(rng.uniform(2, 6))
        if rng.random() < 0.25 and share.any():  # It replaces the tissue, whose borders then do not show through it.
            sos += (np.average(sos, weights=share) + contrast - sos) * share.clip(0, 1)
        else:
            sos += contrast * share


def _bones(sketch: Sketch, sos: Field, tissues: Tissues) -> NDArray[np.bool_]:
    """Paint the muscle around any bones, and return where the bones are."""
    rng = sketch.rng
    bone = np.zeros(sos.shape, bool)
    for _ in range(rng.choice(3, p=[0.68, 0.28, 0.04])):
        z, x = sketch.somewhere(35, 120, 1.3)
        if rng.random() < 0.4:  # Operators aim beside the pubic bone, so it often just enters the map.
            x = rng.choice([-1, 1]) * (sketch.half_width + rng.uniform(-3, 6))
        outside = sketch.organ(z, x, rng.uniform(8, 26), rng.uniform(4, 12), rng.normal(np.pi / 2, 0.6))
        sos[outside < rng.uniform(-1, 5) + 2 * sketch.noise(15)] = tissues.muscle
        bone |= (outside < 0) & (outside > rng.choice([-np.inf, -rng.uniform(1.5, 4)], p=[0.8, 0.2]))
    return bone
