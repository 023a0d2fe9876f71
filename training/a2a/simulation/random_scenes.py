"""Random scenes from random scanners, by single scattering and delay-and-sum, fast enough to make thousands on a GPU.

Lengths are in wavelengths, and times are the lengths that sound covers in them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from usct_edge.runtime.models.a2a.limits import MOST_APERTURES
from usct_edge.training.a2a.data.smoothing import smoothed

ELEMENTS = 64
SAMPLES_PER_WAVELENGTH = 8
MARGIN = 0.12  # Scatterers lie this far beyond each side of the image, as their side lobes reach in.
SCENES = 6  # for each scanner, whose delays they share
MAP = 160  # cells along each side of an echogenicity map
LOBE_MARGIN = 2.5  # Power above this many times what the tissue under it explains is clutter.


class Scenes(NamedTuple):
    echoes: Tensor  # (scene, MOST_APERTURES, H, W) complex, with zeros past the last aperture
    tissue: Tensor  # (scene, H, W): the share of the compound's local power that is not clutter
    noise: Tensor  # (MOST_APERTURES, H, W) complex: the channels' noise, beamformed, of unit power
    apertures: int


@dataclass(frozen=True)
class Scanner:
    apertures: int
    pitch: float
    sources: list[tuple[float, float]]  # (x, z) of each transmit's virtual source
    listeners: list[slice]  # the elements that each sub-aperture receives on
    f_number: float
    corner: tuple[float, float]  # (x, z) of the first pixel
    pixel: tuple[float, float]
    pulse: float  # the standard deviation of its envelope

    @classmethod
    def draw(cls, rng: np.random.Generator, size: int) -> "Scanner":
        apertures, phased = int(rng.choice([2, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8])), rng.random() < 0.55
        dz = log_uniform(rng, 0.17, 0.75 if phased else 0.5)
        dx = min(dz * (1 if rng.random() < 0.5 else rng.uniform(0.8, 2.2)), 0.9 if phased else 0.5)
        places = (np.arange(apertures) + 0.5) / apertures - 0.5
        if phased:
            pitch, f_number, top = rng.uniform(0.42, 0.7), 0.0, rng.uniform(10, 110)
            sources = [(x * ELEMENTS * pitch, -2.0) for x in places * min(1, rng.uniform(0.2, 2.5))]
            left = dx * size * -0.5 + rng.normal(0, 0.15) * top
        else:
            pitch, f_number, top = (
                max(rng.uniform(0.9, 1.4), dx * size / ELEMENTS / 1.3),
                rng.uniform(0, 2.5),
                rng.uniform(8, 110),
            )
            sources = [(1e3 * math.sin(a), -1e3 * math.cos(a)) for a in places * log_uniform(rng, 0.01, 0.5)]
            left = dx * size * -0.5
        listeners = [slice(None)] * apertures
        if rng.random() < (0.08 if phased else 0.35):  # one transmit, and the receivers shared out
            sources, run = [(0.0, sources[0][1])] * apertures, ELEMENTS // apertures
            interleaved = rng.random() < 0.8 or f_number > 0
            listeners = [
                slice(n, None, apertures) if interleaved else slice(n * run, (n + 1) * run) for n in range(apertures)
            ]
        return cls(apertures, pitch, sources, listeners, f_number, (left, top), (dx, dz), log_uniform(rng, 0.5, 1.5))


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def simulate(rng: np.random.Generator, size: int, device: torch.device) -> Scenes:
    """SCENES scenes of size x size pixels from one random scanner. PyTorch's global seed draws the speckle."""
    scanner = Scanner.draw(rng, size)
    place = torch.rand(round(size**2 * rng.uniform(0.35, 0.9)), 2, device=device) * (1 + 2 * MARGIN) - MARGIN
    cells = ((place + MARGIN) / (1 + 2 * MARGIN) * MAP).long().clamp(0, MAP - 1)
    # The last scene is uniform: it tells how bright and how coarse this scanner's speckle is at each place.
    maps = np.stack([*(echogenicity(rng) for _ in range(SCENES)), np.ones((MAP, MAP))], 2)
    strength = torch.tensor(maps, dtype=torch.float32, device=device)[cells[:, 1], cells[:, 0]]
    speckle = torch.randn(strength.shape, dtype=torch.complex64, device=device)
    for scene in np.flatnonzero(rng.random(SCENES) < 0.4):
        wires = 10 ** rng.uniform(0.2, rng.uniform(0.8, 2.2), rng.integers(1, 25))
        at = rng.integers(len(place), size=len(wires)), scene
        strength[at], speckle[at] = strength.new_tensor(wires), 1
    images = _images(scanner, place, strength * speckle, size, rng)

    tissue = _tissue_share(images[:-1].sum(1), place, strength)
    if scanner.listeners[0] != slice(None):  # Grating lobes then hide what coherence would say of clutter.
        tissue = torch.ones_like(tissue)
    images = F.pad(images, (0, 0, 0, 0, 0, MOST_APERTURES - scanner.apertures))
    noise = images[-1] / images[-1, : scanner.apertures].abs().square().mean().sqrt()
    return Scenes(images[:SCENES], tissue, noise, scanner.apertures)


def _tissue_share(compounds: Tensor, place: Tensor, strength: Tensor) -> Tensor:
    """How much of each image's power the scatterers right under it explain. The last image is of uniform tissue."""
    size, power = compounds.shape[-1], compounds.abs().square()
    cell = [_speckle_size(compounds[-1], axis) for axis in (0, 1)]
    pixel = (place * size).floor().long().clamp(-1, size) + 1
    under = power.new_zeros((size + 2) ** 2, len(power)).index_add_(
        0, pixel[:, 1] * (size + 2) + pixel[:, 0], strength**2
    )
    under = smoothed(under.T.reshape(-1, size + 2, size + 2)[:, 1:-1, 1:-1], cell)
    explained = under[:-1] / under[-1].clamp(min=1e-20) * smoothed(power[-1], [size / 12] * 2)
    # The lesser of two means: the wider evens out speckle, and the narrower keeps to edges.
    seen = torch.minimum(*(smoothed(power[:-1], [factor * side for side in cell]) for factor in (1.3, 3)))
    return (LOBE_MARGIN * explained / seen.clamp(min=1e-20)).clamp(0, 1)


def echogenicity(rng: np.random.Generator) -> np.ndarray:
    """(MAP, MAP) amplitudes: organs, lesions, cysts and walls, in tissue or in nearly empty water."""
    z, x = np.ogrid[0 : 1 : MAP * 1j, 0 : 1 : MAP * 1j]
    empty = rng.random() < 0.45
    db = np.full((MAP, MAP), rng.uniform(-65, -25) if empty else rng.uniform(-15, 0))
    for number in range(rng.integers(int(empty), 9)):
        radius = log_uniform(rng, 0.08, 0.35) if number == 0 else log_uniform(rng, 0.02, 0.25)
        turned = ((x - rng.uniform(0.1, 0.9)) + 1j * (z - rng.uniform(0.1, 0.9))) * np.exp(
            1j * rng.uniform(0, math.tau)
        )
        turned = turned.real / (1 if rng.random() < 0.5 else log_uniform(rng, 1, 6)) + 1j * turned.imag
        ripple = sum(
            rng.uniform(0, 0.25) * np.cos(rng.integers(2, 8) * np.angle(turned) + k) for k in range(rng.integers(3))
        )
        depth = 1 + ripple - abs(turned) / radius
        if rng.random() < 0.2:
            depth = np.minimum(depth, rng.uniform(0.08, 0.5) - depth)  # a wall around a chamber
        inside = (depth * radius * MAP / (0.3 if rng.random() < 0.75 else rng.uniform(1, 8))).clip(0, 1)
        level = rng.uniform(-25, 8) if rng.random() < 0.8 else rng.uniform(-60, -25)
        db += inside * ((0 if number == 0 and empty else level) - db)
    if rng.random() < 0.5:
        for _ in range(6):
            waves = rng.normal(0, log_uniform(rng, 3, 40), 2)
            db += rng.uniform(0, 2.5) * np.cos(waves[0] * x + waves[1] * z + rng.uniform(0, math.tau))
    return 10 ** ((db - z * rng.choice([0, rng.uniform(0, 35)])) / 20)


def _speckle_size(image: Tensor, axis: int) -> float:
    """The standard deviation, in pixels, of a point's power, from the correlation of neighbours' power."""
    level = smoothed(image.abs().square(), [8, 8])
    power = image.abs().square() / level - 1
    correlation = float((power * power.roll(1, axis)).mean() / power.square().mean())
    return min(10, 0.5 / math.sqrt(-math.log(min(max(correlation, 0.5), 0.999))))


def _images(scanner: Scanner, place: Tensor, strength: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    """(scene + 1, aperture, H, W), of which the last is noise alone."""
    device = place.device
    corner, extent = place.new_tensor(scanner.corner), place.new_tensor(scanner.pixel) * size
    x, z = (corner + place * extent).unbind(1)
    strength = strength * (z > 2)[:, None]
    axis = (torch.arange(size, device=device) + 0.5) / size
    grid_z, grid_x = (corner + torch.cartesian_prod(axis, axis).flip(1) * extent).unbind(1)[::-1]
    elements = (torch.arange(ELEMENTS, device=device)[:, None] - (ELEMENTS - 1) / 2) * scanner.pitch
    # Aberration, as a thin screen on the array, and motion, as a step that varies smoothly over the scene.
    ripple = np.convolve(rng.normal(size=ELEMENTS + 7), np.hanning(8), "valid") / 1.6
    screen = place.new_tensor(ripple * rng.choice([0, 0, rng.uniform(0, 0.15)]))[:, None]
    waves = place @ place.new_tensor(rng.normal(0, 3, 2)) + rng.uniform(0, math.tau)
    step = waves.cos() * rng.choice([0, 0, 0, rng.uniform(0, 0.3)]) / scanner.apertures**0.7
    directive, tapered = rng.random() < 0.6, rng.random() < 0.3
    reach = math.hypot(
        abs(scanner.corner[0]) + 1.3 * float(extent[0]) + 1.4 * ELEMENTS, float(corner[1] + 1.2 * extent[1])
    )
    samples = 256 * math.ceil(2.2 * reach * SAMPLES_PER_WAVELENGTH / 256)
    frequency = torch.fft.fftfreq(samples, 1 / SAMPLES_PER_WAVELENGTH, device=device)[:, None]
    widths = place.new_tensor([1] * strength.shape[1] + [log_uniform(rng, 0.3, 1.1)]) * scanner.pulse
    pulse = (-2 * (math.pi * frequency * widths).square()).exp()
    # Baseband about the axis, or about the ray from the array's centre.
    carrier = 2 * (torch.hypot(grid_x, grid_z) if scanner.sources[0][1] > -9 and rng.random() < 0.75 else grid_z)

    images = []
    for number, ((source_x, source_z), listeners) in enumerate(zip(scanner.sources, scanner.listeners, strict=True)):
        at = elements[listeners]
        first = torch.arange(len(at), device=device)[:, None] * samples

        moved = z + step * (number - (scanner.apertures - 1) / 2)
        back = torch.hypot(x - at, moved)
        time = torch.hypot(x - source_x, moved - source_z) + source_z + back + screen[listeners]
        weight = (
            torch.sinc(0.85 * scanner.pitch * (x - at) / back) * moved / back if directive else torch.ones_like(back)
        )
        sample = first + (time * SAMPLES_PER_WAVELENGTH).round().long().clamp(0, samples - 1)
        channels = torch.zeros(len(at) * samples, strength.shape[1] + 1, dtype=torch.complex64, device=device)
        echoes = torch.polar(weight.abs(), -math.tau * time).reshape(len(at), -1, 1) * strength
        torch.view_as_real(channels)[:, :-1].index_add_(0, sample.flatten(), torch.view_as_real(echoes).flatten(0, 1))
        channels[:, -1] = torch.randn_like(channels[:, -1])
        channels = torch.fft.ifft(torch.fft.fft(channels.unflatten(0, (len(at), -1)), dim=1) * pulse, dim=1)

        time = torch.hypot(grid_x - source_x, grid_z - source_z) + source_z + torch.hypot(grid_x - at, grid_z)
        aside = (grid_x - at).abs() * 2 * scanner.f_number / grid_z.clamp(min=12 * scanner.f_number + 1)
        window = (aside * math.pi / 2).cos() * (aside < 1) if tapered else (aside < 1).float()
        sample = first + (time * SAMPLES_PER_WAVELENGTH).round().long().clamp(0, samples - 1)
        focus = torch.polar(window.abs() + 1e-3, math.tau * (time - carrier))
        images.append((channels.flatten(0, 1)[sample] * focus[..., None]).sum(0))
    return torch.stack(images).permute(2, 0, 1).unflatten(2, (size, size))
