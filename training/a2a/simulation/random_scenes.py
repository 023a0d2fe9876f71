"""Random scenes from random scanners: channel data by single scattering, which the package's beamformer images.

Lengths are in wavelengths. A time is expressed as the distance that sound travels in that time.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from usct_edge.runtime.channels.beamformer import Beamformer
from usct_edge.runtime.channels.beamforming import Beamforming
from usct_edge.runtime.channels.sequence import PulseSequence
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.limits import MAX_APERTURES
from usct_edge.training.a2a.data.smoothing import smoothed

ELEMENTS = 64
SAMPLES_PER_WAVELENGTH = 2  # of the channels' IQ
OVERSAMPLING = 4  # An echo's envelope is placed on a grid that is this many times as fine.
MARGIN = 0.12  # Scatterers extend this fraction of the image beyond each side, as their side lobes reach into it.
SCENES = 6  # scenes per scanner, which share its delays
MAP = 160  # cells along each side of an echogenicity map
LOBE_MARGIN = 2.5  # Power is clutter where it exceeds this multiple of the power that the local scatterers explain.


class Scenes(NamedTuple):
    """The simulated scenes of one scanner, and a sample of its noise."""

    echoes: Tensor  # (scene, MAX_APERTURES, H, W) complex, with zeros past the last aperture
    tissue: Tensor  # (scene, H, W): the share of the compound's local power that is not clutter
    noise: Tensor  # (MAX_APERTURES, H, W) complex: the channels' noise, beamformed, of unit power
    apertures: int


@dataclass(frozen=True)
class Scanner:
    """An array, its transmit sequence and its image grid. Lengths are in wavelengths."""

    apertures: int
    pitch: float
    sources: list[tuple[float, float]]  # (x, z) of each transmit's virtual source
    listeners: list[slice]  # the elements that each sub-aperture receives on
    f_number: float
    corner: tuple[float, float]  # (x, z) of the first pixel
    pixel: tuple[float, float]  # (x, z) spacing
    pulse: float  # the standard deviation of the pulse's envelope

    @classmethod
    def draw(cls, rng: np.random.Generator, size: int) -> "Scanner":
        """Draw a random phased or linear array that images `size` x `size` pixels."""
        apertures = int(rng.choice([2, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8]))
        phased = rng.random() < 0.55
        dz = log_uniform(rng, 0.17, 0.75 if phased else 0.5)
        dx = min(dz * (1 if rng.random() < 0.5 else rng.uniform(0.8, 2.2)), 0.9 if phased else 0.5)
        offsets = (np.arange(apertures) + 0.5) / apertures - 0.5
        if phased:
            pitch = rng.uniform(0.42, 0.7)
            f_number = 0.0
            top = rng.uniform(10, 110)
            sources = [(x * ELEMENTS * pitch, -2.0) for x in offsets * min(1, rng.uniform(0.2, 2.5))]
            left = dx * size * -0.5 + rng.normal(0, 0.15) * top
        else:
            pitch = max(rng.uniform(0.9, 1.4), dx * size / ELEMENTS / 1.3)
            f_number = rng.uniform(0, 2.5)
            top = rng.uniform(8, 110)
            sources = [(1e3 * math.sin(a), -1e3 * math.cos(a)) for a in offsets * log_uniform(rng, 0.01, 0.5)]
            left = dx * size * -0.5
        listeners = [slice(None)] * apertures
        if rng.random() < (0.08 if phased else 0.35):  # One transmit is split into receive sub-apertures.
            sources = [(0.0, sources[0][1])] * apertures
            group_size = ELEMENTS // apertures
            interleaved = rng.random() < 0.8 or f_number > 0
            listeners = [
                slice(n, None, apertures) if interleaved else slice(n * group_size, (n + 1) * group_size)
                for n in range(apertures)
            ]
        return cls(apertures, pitch, sources, listeners, f_number, (left, top), (dx, dz), log_uniform(rng, 0.5, 1.5))

    def beamforming(self, size: int) -> Beamforming:
        """Return the settings for images of `size` x `size` pixels. The frequency and the speed of sound are both 1."""
        element_x = (np.arange(ELEMENTS) - (ELEMENTS - 1) / 2) * self.pitch
        delays = np.array([np.hypot(element_x - x, z) for x, z in self.sources])
        delays -= delays.min(1, keepdims=True)
        columns, rows = (at + (np.arange(size) + 0.5) * step for at, step in zip(self.corner, self.pixel, strict=True))
        # The record holds every pixel's echo, and the tail of its pulse.
        last = delays.max() + 2 * math.hypot(abs(columns).max() + element_x[-1], rows[-1]) + 8 * self.pulse
        sequence = PulseSequence(
            element_x_m=tuple(element_x.tolist()),
            element_z_m=(0.0,) * ELEMENTS,
            tx_delays_s=tuple(map(tuple, delays.tolist())),
            start_times_s=(0.0,) * self.apertures,
            samples=64 * math.ceil(last * SAMPLES_PER_WAVELENGTH / 64),
            sampling_hz=SAMPLES_PER_WAVELENGTH,
            centre_hz=1,
            sound_speed_m_s=1,
            demodulation_hz=1,
        )
        return Beamforming(sequence, Grid(tuple(rows.tolist()), tuple(columns.tolist())), self.f_number, self.apertures)


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Draw a value between `low` and `high` whose logarithm is uniformly distributed."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def simulate(rng: np.random.Generator, size: int, device: torch.device) -> Scenes:
    """Simulate SCENES scenes of `size` x `size` pixels on one random scanner. The speckle uses PyTorch's global RNG."""
    scanner = Scanner.draw(rng, size)
    positions = torch.rand(round(size**2 * rng.uniform(0.35, 0.9)), 2, device=device) * (1 + 2 * MARGIN) - MARGIN
    cells = ((positions + MARGIN) / (1 + 2 * MARGIN) * MAP).long().clamp(0, MAP - 1)
    # The last scene is uniform: it gives the local brightness and the size of this scanner's speckle.
    maps = np.stack([*(echogenicity(rng) for _ in range(SCENES)), np.ones((MAP, MAP))], 2)
    strength = torch.tensor(maps, dtype=torch.float32, device=device)[cells[:, 1], cells[:, 0]]
    speckle = torch.randn(strength.shape, dtype=torch.complex64, device=device)
    for scene in np.flatnonzero(rng.random(SCENES) < 0.4):
        wires = 10 ** rng.uniform(0.2, rng.uniform(0.8, 2.2), rng.integers(1, 25))
        at = rng.integers(len(positions), size=len(wires)), scene
        strength[at] = strength.new_tensor(wires)
        speckle[at] = 1
    images = _images(scanner, positions, strength * speckle, size, rng)

    tissue = _tissue_share(images[:-1].sum(1), positions, strength)
    if scanner.listeners[0] != slice(None):  # With a receive split, grating lobes hide clutter's incoherence.
        tissue = torch.ones_like(tissue)
    images = F.pad(images, (0, 0, 0, 0, 0, MAX_APERTURES - scanner.apertures))
    noise = images[-1] / images[-1, : scanner.apertures].abs().square().mean().sqrt()
    return Scenes(images[:SCENES], tissue, noise, scanner.apertures)


def _tissue_share(compounds: Tensor, positions: Tensor, strength: Tensor) -> Tensor:
    """Return the fraction (scene, H, W) of each compound's power that the local scatterers explain.

    The last compound is of uniform tissue. It is the reference, and has no entry in the result.
    """
    size = compounds.shape[-1]
    power = compounds.abs().square()
    speckle_size = [_speckle_size(compounds[-1], axis) for axis in (0, 1)]
    pixel = (positions * size).floor().long().clamp(-1, size) + 1
    scattering = power.new_zeros((size + 2) ** 2, len(power)).index_add_(
        0, pixel[:, 1] * (size + 2) + pixel[:, 0], strength**2
    )
    scattering = smoothed(scattering.T.reshape(-1, size + 2, size + 2)[:, 1:-1, 1:-1], speckle_size)
    explained = scattering[:-1] / scattering[-1].clamp(min=1e-20) * smoothed(power[-1], [size / 12] * 2)
    # The smaller of two local means is used: the wide one averages out speckle, and the narrow one preserves edges.
    observed = torch.minimum(*(smoothed(power[:-1], [factor * side for side in speckle_size]) for factor in (1.3, 3)))
    return (LOBE_MARGIN * explained / observed.clamp(min=1e-20)).clamp(0, 1)


def echogenicity(rng: np.random.Generator) -> np.ndarray:
    """Draw an amplitude map (MAP, MAP) of organs, lesions, cysts and walls, in tissue or in nearly empty water."""
    z, x = np.ogrid[0 : 1 : MAP * 1j, 0 : 1 : MAP * 1j]
    empty = rng.random() < 0.45
    db = np.full((MAP, MAP), rng.uniform(-65, -25) if empty else rng.uniform(-15, 0))
    for number in range(rng.integers(int(empty), 9)):
        radius = log_uniform(rng, 0.08, 0.35) if number == 0 else log_uniform(rng, 0.02, 0.25)
        rotated = ((x - rng.uniform(0.1, 0.9)) + 1j * (z - rng.uniform(0.1, 0.9))) * np.exp(
            1j * rng.uniform(0, math.tau)
        )
        rotated = rotated.real / (1 if rng.random() < 0.5 else log_uniform(rng, 1, 6)) + 1j * rotated.imag
        ripple = sum(
            rng.uniform(0, 0.25) * np.cos(rng.integers(2, 8) * np.angle(rotated) + k) for k in range(rng.integers(3))
        )
        depth = 1 + ripple - abs(rotated) / radius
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
    """Estimate a point target's width along `axis` (sigma of its power, in pixels) from neighbours' correlation."""
    level = smoothed(image.abs().square(), [8, 8])
    power = image.abs().square() / level.clamp(min=1e-20) - 1
    correlation = float((power * power.roll(1, axis)).mean() / power.square().mean())
    return min(10, 0.5 / math.sqrt(-math.log(min(max(correlation, 0.5), 0.999))))


def _images(scanner: Scanner, positions: Tensor, strength: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    """Simulate and beamform the echoes. Return complex (scene + 1, aperture, H, W), whose last scene is only noise."""
    beamforming = scanner.beamforming(size)
    channels = _channels(scanner, beamforming.sequence, positions, strength, size, rng)
    beamformer = Beamformer(beamforming)
    images = np.stack([beamformer(frame) for frame in torch.view_as_real(channels).numpy(force=True)])
    # The beamformer demodulates along depth. Most phased scanners do so along the ray from the array's centre.
    if scanner.sources[0][1] > -9 and rng.random() < 0.75:
        x, z = beamforming.grid.positions_m()
        images *= np.exp(2j * math.tau * (z - np.hypot(x, z))).astype(np.complex64)
    return torch.from_numpy(images).to(positions.device)


def _channels(
    scanner: Scanner, sequence: PulseSequence, positions: Tensor, strength: Tensor, size: int, rng: np.random.Generator
) -> Tensor:
    """Return the channels' IQ, complex (scene + 1, transmit, sample, element), whose last scene is only noise.

    Each sub-aperture has a transmit of its own, in which the elements that do not listen hold zeros.
    """
    device = positions.device
    x, z = (positions.new_tensor(scanner.corner) + positions * positions.new_tensor(scanner.pixel) * size).unbind(1)
    strength = strength * (z > 2)[:, None]
    across = x - positions.new_tensor(sequence.element_x_m)[:, None]
    # Aberration is a thin phase screen at the array. Motion is an axial step that varies smoothly over the scene.
    ripple = np.convolve(rng.normal(size=ELEMENTS + 7), np.hanning(8), "valid") / 1.6
    screen = positions.new_tensor(ripple * rng.choice([0, 0, rng.uniform(0, 0.15)]))[:, None]
    waves = positions @ positions.new_tensor(rng.normal(0, 3, 2)) + rng.uniform(0, math.tau)
    step = waves.cos() * rng.choice([0, 0, 0, rng.uniform(0, 0.3)]) / scanner.apertures**0.7
    directive = rng.random() < 0.6
    rate, samples = OVERSAMPLING * SAMPLES_PER_WAVELENGTH, OVERSAMPLING * sequence.samples
    frequency = torch.fft.fftfreq(samples, 1 / rate, device=device)[:, None]
    widths = positions.new_tensor([1] * strength.shape[1] + [log_uniform(rng, 0.3, 1.1)]) * scanner.pulse
    kept = torch.arange(-sequence.samples // 2, sequence.samples // 2, device=device).roll(sequence.samples // 2)
    pulse = (-2 * (math.pi * frequency[kept] * widths).square()).exp()

    channels = torch.zeros(len(widths), *sequence.shape, dtype=torch.complex64, device=device)
    for number, (delays, listeners) in enumerate(zip(sequence.tx_delays_s, scanner.listeners, strict=True)):
        moved = z + step * (number - (scanner.apertures - 1) / 2)
        paths = torch.hypot(across, moved)
        arrival = (paths + positions.new_tensor(delays)[:, None]).amin(0)
        paths = paths[listeners]
        time = arrival + paths + screen[listeners]
        sample = (time * rate).round().long()
        weight = ((sample >= 0) & (sample < samples)).float()
        if directive:
            weight *= torch.sinc(0.85 * scanner.pitch * across[listeners] / paths) * moved / paths
        sample = torch.arange(len(paths), device=device)[:, None] * samples + sample.clamp(0, samples - 1)
        impulses = channels.new_zeros(len(paths) * samples, len(widths))
        echoes = torch.polar(weight.abs(), -math.tau * time)[..., None] * strength
        torch.view_as_real(impulses)[:, :-1].index_add_(0, sample.flatten(), torch.view_as_real(echoes).flatten(0, 1))
        impulses[:, -1] = torch.randn_like(impulses[:, -1])
        spectra = torch.fft.fft(impulses.unflatten(0, (len(paths), -1)), dim=1)[:, kept]
        channels[:, number, :, listeners] = torch.fft.ifft(spectra * pulse, dim=1).permute(2, 1, 0)
    return channels
