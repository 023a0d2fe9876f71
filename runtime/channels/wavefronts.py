"""What kind of wave each transmit's delays launch."""

import numpy as np

from usct_edge.runtime.channels.sequence import PulseSequence

DIRECTIONS = np.radians(np.linspace(-89.5, 89.5, 180))
MAX_LAG_PERIODS = 0.25
MAX_JUDGED = 8  # Judging this many transmits is enough to tell the kind of a scan.


def unfocusable(sequence: PulseSequence) -> str | None:
    """Return why the transmits are not plane, diverging or single-element waves, or None if they are.

    The beamformer takes a wave to arrive with the first element's wavelet. That holds if every firing element is on
    the wave front somewhere at the greatest depth. Past a focus, only the elements at the aperture's ends are.
    """
    all_delays_s = sequence.delays_s
    for transmit in np.unique(np.linspace(0, len(all_delays_s) - 1, MAX_JUDGED).round().astype(int)):
        fires = ~np.isnan(all_delays_s[transmit])
        delays_s, positions_m = all_delays_s[transmit, fires], sequence.positions_m[fires]
        far_m = sequence.depths_m[1] * np.stack([np.sin(DIRECTIONS), np.cos(DIRECTIONS)], 1)
        points_m = np.concatenate([far_m + positions_m[n] for n in (0, len(positions_m) // 2, -1)])
        offsets_m = points_m[:, None] - positions_m
        arrivals_s = delays_s + np.hypot(offsets_m[..., 0], offsets_m[..., 1]) / sequence.sound_speed_m_s
        lags_s = (arrivals_s - arrivals_s.min(1, keepdims=True)).min(0)
        if np.median(lags_s) * sequence.centre_hz > MAX_LAG_PERIODS:
            return (
                f"transmit {transmit} is focused, or is not one wave front; focused line-by-line scans are not "
                "beamformed, so acquire plane, diverging or single-element transmits, or save the scanner's own IQ"
            )
    return None


def widest_ray_rad(sequence: PulseSequence) -> float:
    """Return the largest angle from an element's normal at which any transmit's wave leaves the array."""
    sines = abs(np.diff(sequence.delays_s, axis=1)) * sequence.sound_speed_m_s / sequence.spacings_m
    if np.isnan(sines).all():  # A single element sends a wave in every direction.
        return np.pi / 2
    return float(np.arcsin(min(1, np.nanmax(sines))))
