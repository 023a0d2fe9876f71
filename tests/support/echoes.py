"""Channel data from point scatterers, by Huygens's principle: a model that shares nothing with the beamformer."""

from functools import cache

import numpy as np

SPEED_M_S = 1540.0
CENTRE_HZ = 5e6
WAVELENGTH_M = SPEED_M_S / CENTRE_HZ
PULSE_S = 0.55 / CENTRE_HZ  # the standard deviation of the pulse's envelope, for a band of 68%
WIRES_M = np.array([-2e-3 + 8e-3j, 1.5e-3 + 13e-3j])  # x + iz


def array_m(elements=32, pitch_m=0.3e-3, radius_m=None):
    """The elements' positions as x + iz. A curved array's middle is at the origin."""
    along_m = (np.arange(elements) - (elements - 1) / 2) * pitch_m
    return along_m + 0j if radius_m is None else 1j * radius_m * (np.exp(-1j * along_m / radius_m) - 1)


def plane_delays_s(elements_m, angles_rad):
    paths_m = np.sin(angles_rad)[:, None] * elements_m.real + np.cos(angles_rad)[:, None] * elements_m.imag
    return (paths_m - paths_m.min(1, keepdims=True)) / SPEED_M_S


def diverging_delays_s(elements_m, sources_m):
    paths_m = abs(elements_m - np.asarray(sources_m)[:, None])
    return (paths_m - paths_m.min(1, keepdims=True)) / SPEED_M_S


def analytic(elements_m, delays_s, times_s, points_m=WIRES_M, strengths=1.0, pulse_s=PULSE_S):
    """The analytic signal, (transmit, sample, element), at `times_s`, which is (sample,) or (transmit, sample).

    The RF is its real part. A pulse's peak leaves each element at its delay, and a NaN delay does not fire.
    """
    times_s = np.broadcast_to(times_s, (len(delays_s), np.shape(times_s)[-1]))
    paths_s = abs(np.asarray(points_m)[:, None] - elements_m) / SPEED_M_S
    period_s = 1.2 * max(times_s.max(), np.nanmax(delays_s) + 2 * paths_s.max()) - min(0, times_s.min())
    frequencies = np.arange(0.05 * CENTRE_HZ, 2 * CENTRE_HZ, 1 / period_s)
    pulse = np.exp(-2 * (np.pi * pulse_s * (frequencies - CENTRE_HZ)) ** 2)
    travel = np.exp(-2j * np.pi * frequencies[:, None, None] * paths_s) / np.sqrt(paths_s / 1e-5)
    firing = np.nan_to_num(np.exp(-2j * np.pi * frequencies[:, None, None] * np.asarray(delays_s)))
    spectra = (firing @ travel.swapaxes(1, 2) * strengths) @ travel * (pulse / pulse.sum())[:, None, None]
    return np.exp(2j * np.pi * times_s[..., None] * frequencies) @ spectra.swapaxes(0, 1)


def plain_form(elements_m, delays_s, depth_m=0.017, sampling_hz=4 * CENTRE_HZ, start_s=0.0, is_iq=False, **scene):
    """The arrays of a plain file with one frame."""
    since_first_s = np.arange(int((2.2 * depth_m / SPEED_M_S - start_s) * sampling_hz)) / sampling_hz
    signal = analytic(elements_m, delays_s, start_s + since_first_s, **scene)
    arrays = {"sampling_hz": sampling_hz, "centre_hz": CENTRE_HZ, "sound_speed_m_s": SPEED_M_S, "start_time_s": start_s}
    arrays |= {"element_x_m": elements_m.real, "element_z_m": elements_m.imag, "tx_delays_s": delays_s}
    if not is_iq:
        return arrays | {"channels": signal.real.astype(np.float32)}
    iq = signal * np.exp(-2j * np.pi * CENTRE_HZ * since_first_s)[:, None]
    return arrays | {"channels": iq.astype(np.complex64), "demodulation_hz": CENTRE_HZ}


def speckle(seed=0, count=600, width_m=0.012, depth_m=0.017):
    """Random scatterers, as the keywords of `analytic`."""
    rng = np.random.default_rng(seed)
    points_m = rng.uniform(-width_m / 2, width_m / 2, count) + 1j * rng.uniform(2e-3, depth_m, count)
    return {"points_m": points_m, "strengths": rng.normal(size=count)}


def position_errors_m(compound, grid, wires_m=WIRES_M):
    """How far each wire's image lies from its place, by the centroid of its main lobe's intensity."""
    x_m, z_m = grid.positions_m()
    errors_m = []
    for wire_m in wires_m:
        offsets_m = x_m + 1j * z_m - wire_m
        intensity = abs(compound) ** 2 * (abs(offsets_m) < 2e-3)
        weights = (intensity - intensity.max() / 4).clip(0)
        errors_m.append(abs((weights * offsets_m).sum() / weights.sum()))
    return np.array(errors_m)


@cache
def tissue(angles_rad=(-0.05, 0, 0.05), is_iq=False, seed=0):
    """The plain form of plane waves into speckle, with the two wires 25 dB above it."""
    scene = speckle(seed, count=400)
    scene = {"points_m": np.r_[scene["points_m"], WIRES_M], "strengths": np.r_[scene["strengths"], 12, 12]}
    elements_m = array_m()
    sampling_hz = (1.5 if is_iq else 4) * CENTRE_HZ
    return plain_form(elements_m, plane_delays_s(elements_m, angles_rad), 0.015, sampling_hz, is_iq=is_iq, **scene)
