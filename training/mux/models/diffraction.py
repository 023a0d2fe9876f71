"""An image of the waves that tissue scatters forwards, which follow each crossing pulse.

Echoes show the edges that face a probe. These waves show the edges that run from one probe towards the other.
"""

import numpy as np
import torch
from torch import Tensor

from usct_edge.training.mux.models.arrivals import Picker
from usct_edge.training.mux.models.base import Tables
from usct_edge.training.mux.models.delay_and_sum import BLANK, LAGS, DelayAndSum, in_mirrored_bands
from usct_edge.training.mux.models.layout import MM_PER_US, Layout, centres
from usct_edge.training.mux.models.tuning import Tuning

TILTS = 3
MAX_MEMBERS = 48
INSTANTS = 24
FREQUENCIES = 48


class Diffraction(Tables):
    """Images the forward-scattered waves by delay-and-sum.

    Each trace is timed from its own first arrival, so the image needs no estimate of the speeds along the ray.
    """

    def __init__(self, picker: Picker, layout: Layout, tuning: Tuning) -> None:
        super().__init__()
        geometry = layout.geometry
        longest_us = tuning.longest_detour_periods / geometry.pulse_mhz
        instants_us = picker.instants_us.numpy()
        frequency_mhz = (np.arange(FREQUENCIES) + 0.5) / (instants_us.max() + longest_us)
        phase = 2 * np.pi * instants_us * frequency_mhz
        self.cosine, self.sine = self.table(np.cos(phase)), self.table(np.sin(phase))

        # The lags are the real and imaginary parts of the analytic signal, in two bands.
        late_us = np.linspace(0, longest_us, INSTANTS)
        low = 0.5 ** ((frequency_mhz / (tuning.band_split * geometry.pulse_mhz)) ** 4)
        waves = np.exp(2j * np.pi * np.outer(frequency_mhz, late_us))[..., None] * np.stack([low, 1 - low], 1)[:, None]
        # Few rays carry wide-angle scattering, so later samples get more gain.
        waves *= np.sqrt(late_us * geometry.pulse_mhz + 0.25)[:, None] * (2 * frequency_mhz[0] * 2 * picker.step_us)
        parts = np.stack([waves, 1j * waves]).view(float).reshape(2, FREQUENCIES, INSTANTS, LAGS)
        parts = np.pad(parts, ((0, 0), (0, 0), (1, 0), (0, 0)))
        # (probe, real or imaginary, frequency) -> (instant, probe, lag)
        self.synthesis = self.table(np.einsum("rfil,pq->prfiql", parts, np.eye(2)).reshape(4 * FREQUENCIES, -1))

        z = centres(geometry.depth_mm, layout.rows // 2)[:, None, None, None]
        x = centres(geometry.width_mm, layout.columns // 2)[:, None, None]
        source_dx = x - geometry.source_x_mm
        receiver_dx = layout.group_x_mm[:, None] - x
        receiver_dz = geometry.depth_mm - z
        detour_mm = (
            np.hypot(z, source_dx) + np.hypot(receiver_dz, receiver_dx) - np.hypot(geometry.depth_mm, layout.offset_mm)
        )
        instant = np.round(detour_mm / MM_PER_US / late_us[1]).astype(int)
        trace = np.arange(layout.offset_mm.size).reshape(layout.offset_mm.shape)
        rows = np.where(instant < INSTANTS, trace * (INSTANTS + 1) + instant + 1, BLANK)
        tilt = np.arctan2(source_dx, z) + np.arctan2(receiver_dx, receiver_dz)
        members = in_mirrored_bands(rows, tilt, detour_mm, (TILTS, 1), MAX_MEMBERS)
        self.sum = DelayAndSum(
            members, INSTANTS + 1, len(geometry.source_x_mm), np.full((len(z), 1), tuning.diffraction_gain)
        )

    def forward(self, wave: Tensor, pulse: Tensor, polarity: Tensor, ray_weights: Tensor, weights: Tensor) -> Tensor:
        """Return images (batch, probe, tilt, lag, row / 2, column / 2), with depth measured from the firing probe.

        `wave` and `pulse` come from the picker, for the crossing paths. `polarity` and `ray_weights` are
        (batch, probe, group, source), one value per ray. `weights` is (batch, probe, source), one per shot.
        """
        batch = len(wave)
        rays = ray_weights.shape[2] * ray_weights.shape[3]
        wave, pulse = wave.reshape(-1, len(self.cosine)), pulse.reshape(-1, len(self.cosine))
        wave_cos, wave_sin = wave @ self.cosine, wave @ self.sine
        pulse_cos, pulse_sin = pulse @ self.cosine, pulse @ self.sine
        # This is the cross-spectrum of the wave and its arrival marker, which moves the arrival to time zero.
        aligned = torch.cat(
            [wave_cos * pulse_cos + wave_sin * pulse_sin, wave_cos * pulse_sin - wave_sin * pulse_cos], 1
        ).reshape(batch, 2 * rays, -1)
        ray_weights = ray_weights.reshape(batch, -1, 1)
        aligned = aligned * polarity.reshape(batch, -1, 1)
        # The mean over all rays is the unscattered pulse, so it is subtracted.
        shared = (ray_weights / (ray_weights.sum(1, keepdim=True) + 1e-3)).transpose(1, 2) @ aligned
        scattered = ((aligned - shared) * ray_weights).reshape(batch, 2, rays, -1).transpose(1, 2)
        table = scattered.reshape(-1, len(self.synthesis)) @ self.synthesis
        return self.sum(table.reshape(batch, -1, 2 * LAGS), weights)
