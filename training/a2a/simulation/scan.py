"""A simulated scan of a phantom: its channel data with noise, and the IQ that the package's beamformer makes of it."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt
from tqdm import trange

from usct_edge.runtime.channels.beamformer import Beamformer
from usct_edge.runtime.channels.defaults import beamforming_of
from usct_edge.runtime.channels.facts import Facts, sequence_of
from usct_edge.runtime.channels.options import NO_OPTIONS
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.discovery import CLEAN
from usct_edge.training.a2a.simulation.attenuated_echoes import attenuated_echoes, time_gain
from usct_edge.training.a2a.simulation.lossless_echoes import lossless_echoes
from usct_edge.training.a2a.simulation.phantoms import SCENES, TOP_MM, WIDTH_MM
from usct_edge.training.a2a.simulation.probes import BANDWIDTH, PROBES, SPEED_M_S, Probe

CLEAR_MM = 2.0  # the margin between an edge and the scored regions, in the phantom's coordinates
# The receive filter is this wide at -6 dB, as a share of the centre frequency. In tissue it must also pass the echoes
# whose band has moved down.
WATER_FILTER, TISSUE_FILTER = BANDWIDTH, 1.1
FILTER_ORDER = 10


class Scan:
    """One phantom's channel data, to which any amount of noise can be added."""

    def __init__(self, phantom: str, apertures: int, size: int, seed: int, array: str = "phased") -> None:
        self.rng = np.random.default_rng(seed)
        scene = SCENES[phantom]
        probe = replace(PROBES[array], transmits=apertures)
        axis = (np.arange(size) + 0.5) * WIDTH_MM / size
        rows, columns = TOP_MM + axis, axis - WIDTH_MM / 2
        self.grid = Grid.of(probe.in_metres(rows), probe.in_metres(columns))
        self.regions = {
            f"roi_{name}": region if name == "wire" else distance_transform_edt(region) * WIDTH_MM / size > CLEAR_MM
            for name, region in scene.phantom(columns + 1j * rows[:, None]).regions.items()
        }
        at, strength = scene.scatterers(self.rng)
        attenuation = scene.attenuation_db_cm_mhz
        self._gain = time_gain(probe, attenuation)
        if attenuation:
            self.echoes = self._gain * attenuated_echoes(probe, probe.in_metres(at), strength, attenuation)
        else:
            self.echoes = lossless_echoes(probe, probe.in_metres(at), strength)
        self._filter = _receive_filter(probe, TISSUE_FILTER if attenuation else WATER_FILTER)
        self.facts = facts_of(probe)
        self._beamformer = Beamformer(
            beamforming_of(sequence_of(self.facts, probe.shape, False), NO_OPTIONS, self.grid)
        )
        self.clean = self._beamformer(self.echoes)

    def noisy(self, snr_db: float) -> NDArray[np.complex64]:
        """Return the IQ (N, H, W) with fresh noise. `snr_db` is the SNR in one sub-aperture, over the signal region."""
        return self.clean + self._noise(snr_db)[1]

    def noisy_channels(self, snr_db: float) -> NDArray[np.float32]:
        """Return the RF (transmit, sample, element) with fresh noise, whose image has the SNR that `noisy` gives."""
        return self.echoes + self._noise(snr_db)[0]

    def as_arrays(self, snr_db: float, frames: int, as_channels: bool = False) -> dict[str, Any]:
        """Return a scene file's arrays: the noisy IQ or channel data, the noise-free IQ, the grid and the regions.

        A single frame has no frame axis.
        """
        draw = self.noisy_channels if as_channels else self.noisy
        noisy = np.stack([draw(snr_db) for _ in trange(frames, unit="frame", leave=False, disable=None)])
        noisy = noisy[0] if frames == 1 else noisy
        data = {"channels": noisy, **self.facts.stated()} if as_channels else {"iq": noisy}
        return {**data, CLEAN: self.clean, **self.grid.as_arrays(), **self.regions}

    def _noise(self, snr_db: float) -> tuple[NDArray[np.float32], NDArray[np.complex64]]:
        """Draw white noise, and pass it through the receive filter and the time gain. Return it as RF and as IQ."""
        white = self.rng.standard_normal(self.echoes.shape, np.float32)
        filtered = np.fft.irfft(np.fft.rfft(white, axis=1) * self._filter, white.shape[1], axis=1)
        rf = self._gain * filtered.astype(np.float32)
        iq = self._beamformer(rf)
        signal_power, noise_power = (
            np.mean(abs(each[:, self.regions["roi_signal"]]) ** 2) for each in (self.clean, iq)
        )
        level = np.float32(np.sqrt(signal_power / noise_power) * 10 ** (-snr_db / 20))
        return level * rf, level * iq


def facts_of(probe: Probe) -> Facts:
    """Return the keys of the plain form that describe a probe's RF."""
    transmits = {"angles_rad": probe.angles_rad} if probe.has_plane_waves else {"tx_delays_s": probe.delays_s}
    return Facts.of(
        sampling_hz=probe.sampling_hz,
        centre_hz=probe.centre_hz,
        sound_speed_m_s=SPEED_M_S,
        pitch_m=probe.pitch_m,
        start_time_s=probe.record.start / probe.sampling_hz,
        **transmits,
    )


def _receive_filter(probe: Probe, width: float) -> NDArray[np.float32]:
    """Return the (frequency, 1) response of a flat band-pass filter around the centre frequency."""
    offsets = np.fft.rfftfreq(len(probe.record), probe.centre_hz / probe.sampling_hz) - 1
    return (1 / (1 + (2 * offsets / width) ** FILTER_ORDER)).astype(np.float32)[:, None]
