"""Seeded faults of physical elements. A faulty element affects both of the paths that use it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.models.mux.geometry import Geometry

Case = tuple[str, str]  # a scenario and one of its levels
CLEAN = "clean", ""


@dataclass(frozen=True)
class Faults:
    """The kinds and numbers of faults. Counts are per probe, and each probe's faulty elements are drawn separately."""

    noisy_sources: int = 0  # the paper's S1
    weak_sources: int = 0  # S3: amplitudes of 0.5 to 0.9
    dead_sources: int = 0
    snr_db: float | None = None  # S2: white noise on every trace, relative to the whole frame's power
    noisy_receivers: int = 0  # scattered
    dead_receivers: int = 0  # adjacent
    weak_receivers: int = 0  # in one patch, 6 to 14 dB down
    element_snr_db: float = -10.0  # of a noisy element, relative to its own power on each path


@dataclass
class Damage:
    """Faults assigned to elements. Arrays are (probe, element). Noise amplitudes are relative to the signal."""

    source_gain: NDArray[np.float32]
    source_noise: NDArray[np.float32]
    receiver_gain: NDArray[np.float32]
    receiver_noise: NDArray[np.float32]
    floor: float  # the noise amplitude on every trace, relative to the frame's RMS

    @property
    def failed_transmitters(self) -> list[int]:
        """The transmitters that are dead or have more noise than signal, numbered across both probes."""
        return np.flatnonzero((self.source_gain == 0) | (self.source_noise > 1)).tolist()

    @property
    def failed_receivers(self) -> list[int]:
        """The receivers that are dead or have more noise than signal, numbered across both probes."""
        return np.flatnonzero((self.receiver_gain == 0) | (self.receiver_noise > 1)).tolist()


def place(faults: Faults, geometry: Geometry, rng: np.random.Generator) -> Damage:
    """Assign the faults to random elements of each probe."""
    _, sources, _, receivers = geometry.frame_shape
    source_gain, receiver_gain = np.ones((2, sources), np.float32), np.ones((2, receivers), np.float32)
    source_noise, receiver_noise = np.zeros_like(source_gain), np.zeros_like(receiver_gain)
    noise = 10 ** (-faults.element_snr_db / 20)

    def run_of(length: int) -> slice:
        first = rng.integers(receivers - length + 1)
        return slice(first, first + length)

    for probe in (0, 1):
        order = rng.permutation(sources)
        failed = faults.noisy_sources + faults.dead_sources
        source_noise[probe, order[: faults.noisy_sources]] = noise
        source_gain[probe, order[faults.noisy_sources : failed]] = 0
        weak = order[failed : failed + faults.weak_sources]
        source_gain[probe, weak] = rng.uniform(0.5, 0.9, len(weak))
        if faults.noisy_receivers:
            receiver_noise[probe, rng.permutation(receivers)[: faults.noisy_receivers]] = noise
        if faults.weak_receivers:
            receiver_gain[probe, run_of(faults.weak_receivers)] = rng.uniform(0.2, 0.5)
        if faults.dead_receivers:
            receiver_gain[probe, run_of(faults.dead_receivers)] = 0
    floor = 0.0 if faults.snr_db is None else 10 ** (-faults.snr_db / 20)
    return Damage(source_gain, source_noise, receiver_gain, receiver_noise, floor)


def inflict(frames: Tensor, damage: Sequence[Damage], geometry: Geometry, seed: int) -> Tensor:
    """Apply each frame's damage, and return FP32 frames (batch, path, source, time, receiver).

    Traces may also be coefficients on an orthonormal basis, where white noise stays white.
    """
    fires, listens = geometry.fires.tolist(), geometry.listens.tolist()

    def stacked(values: list[NDArray[np.float32]]) -> Tensor:
        return torch.from_numpy(np.stack(values)).to(frames.device, non_blocking=True)

    gain = stacked([d.source_gain[fires, :, None] * d.receiver_gain[listens, None] for d in damage])
    if not any(d.floor or d.source_noise.any() or d.receiver_noise.any() for d in damage):
        return frames * gain[:, :, :, None]
    power = torch.linalg.vector_norm(frames, dim=3, dtype=torch.float32) ** 2 / geometry.samples
    variance = (
        stacked([d.source_noise[fires, :, None] for d in damage]) ** 2 * power.mean(3, keepdim=True)
        + stacked([d.receiver_noise[listens, None] for d in damage]) ** 2 * power.mean(2, keepdim=True)
        + stacked([np.full((1, 1, 1), d.floor, np.float32) for d in damage]) ** 2 * power.mean((1, 2, 3), keepdim=True)
    )
    noise = torch.randn(frames.shape, device=frames.device, generator=torch.Generator(frames.device).manual_seed(seed))
    return noise.mul_(variance.sqrt()[:, :, :, None]).addcmul_(frames, gain[:, :, :, None])


def everyday_faults(geometry: Geometry, rng: np.random.Generator) -> Faults:
    """Draw a random mix of faults for training. Failed sources are mostly dead, as the model drops noisy ones too."""
    _, sources, _, receivers = geometry.frame_shape

    def count(chance: float, most: float) -> int:
        return int(rng.integers(1, max(1, round(most)) + 1)) if rng.random() < chance else 0

    dead = count(0.4, 0.7 * sources)
    return Faults(
        dead_sources=dead,
        noisy_sources=min(count(0.1, 0.4 * sources), max(0, round(0.7 * sources) - dead)),
        element_snr_db=rng.uniform(0, 25),
        snr_db=rng.triangular(10, 30, 60) if rng.random() < 0.4 else None,
        noisy_receivers=count(0.1, receivers / 8),
        dead_receivers=count(0.2, receivers / 6),
        weak_receivers=count(0.15, receivers / 5),
    )


def scenarios(geometry: Geometry) -> dict[Case, Faults]:
    """Return the evaluation's fault cases by name and level. Counts are for OpenPros's probes, and scale to others."""
    _, sources, _, receivers = geometry.frame_shape

    def scaled_sources(n: int) -> int:
        return min(sources - 1, max(1, n * sources // 10))

    def scaled_receivers(n: int) -> int:
        return max(1, round(n * receivers / 161))

    sweeps = {
        "clean": {"": Faults()},
        "S1": {f"n={scaled_sources(n)}": Faults(noisy_sources=scaled_sources(n)) for n in (1, 3, 5, 7)},
        "S2": {f"{db} dB": Faults(snr_db=db) for db in (50, 40, 30, 20, 10, 5)},
        "S3": {f"n={scaled_sources(n)}": Faults(weak_sources=scaled_sources(n)) for n in (1, 3, 5, 7)},
        "S4": {
            level: Faults(noisy_sources=scaled_sources(noisy), weak_sources=scaled_sources(weak), snr_db=db)
            for level, noisy, weak, db in (("mild", 1, 2, 40), ("moderate", 2, 3, 30), ("severe", 4, 5, 20))
        },
        "dead-sources": {f"n={scaled_sources(n)}": Faults(dead_sources=scaled_sources(n)) for n in (1, 5)},
        "noisy-receivers": {f"n={scaled_receivers(n)}": Faults(noisy_receivers=scaled_receivers(n)) for n in (5, 20)},
        "dead-receivers": {f"n={scaled_receivers(n)}": Faults(dead_receivers=scaled_receivers(n)) for n in (2, 8, 32)},
        "weak-patch": {f"n={scaled_receivers(n)}": Faults(weak_receivers=scaled_receivers(n)) for n in (8, 32)},
    }
    return {(name, level): faults for name, levels in sweeps.items() for level, faults in levels.items()}


def chosen_scenarios(names: str, geometry: Geometry) -> dict[Case, Faults]:
    """Return the cases for `all` or for comma-separated names. The clean case is always included, as the baseline."""
    cases = scenarios(geometry)
    wanted = {name.strip().lower() for name in names.split(",")}
    known = list(dict.fromkeys(name for name, _ in cases))
    if unknown := wanted - {"all", *map(str.lower, known)}:
        raise UsctError(f"There is no scenario named {min(unknown)!r}. Choose from: all, {', '.join(known)}.")
    return {case: faults for case, faults in cases.items() if case == CLEAN or wanted & {"all", case[0].lower()}}
