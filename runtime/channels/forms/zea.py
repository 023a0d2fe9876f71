"""The `raw_data` of zea and OpenH-RF files: (frame, transmit, sample, channel, RF or I and Q).

Current files have `tracks/track_N/{data,scan}` and `probe`. Older ones have `data`, and all settings in `scan`.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.facts import Facts, require_within_limits
from usct_edge.runtime.channels.forms.elements import firing_delays, positions_of, with_positions
from usct_edge.runtime.channels.forms.recording import Arrays, Recording, as_complex
from usct_edge.runtime.channels.forms.settings import Settings, gap_of
from usct_edge.runtime.readers.array_like import verify

DATA = "data/raw_data"
NAME = re.compile(f"(.*/)?{DATA}")
WAVEFORM_SAMPLING_HZ = 250e6  # zea's waveforms are sampled on the clock of a Verasonics scanner.


def find(arrays: Arrays) -> list[str]:
    """Return the name of each track's raw data."""
    return [name for name, array in arrays.items() if NAME.fullmatch(name) and len(array.shape) == 5]


def read(arrays: Arrays, name: str) -> Recording:
    """Describe the raw data `name`."""
    array = arrays[name]
    count, transmits, samples, channels, parts = array.shape
    if parts not in (1, 2):
        raise ValueError(f"the last axis of {name} has {parts} entries, and not 1 for RF or 2 for I and Q")
    scan = Settings(arrays, name.removesuffix(DATA) + "scan/")
    probe = Settings(arrays, "probe/") if scan.absent("probe_geometry") else scan
    positions_m = positions_of(probe.array("probe_geometry"), "probe_geometry")
    elements = channels if positions_m is None else len(positions_m)
    require_within_limits(shape := (transmits, samples, max(elements, channels)))
    receivers = _receivers(scan, transmits, channels, elements)
    verify(array)

    def frame(index: int) -> NDArray[Any]:
        stored = np.asarray(array[index])
        values = as_complex(stored[..., 0], stored[..., 1]) if parts == 2 else stored[..., 0]
        if receivers is None:
            return values
        by_element = np.zeros(shape, values.dtype)
        np.put_along_axis(by_element, receivers[:, None], values, 2)
        return by_element

    # In harmonic imaging, the echoes lie around the demodulation frequency, and not around the transmitted one.
    centre_hz = scan.number("demodulation_frequency") or scan.number("center_frequency") or None
    speed_m_s = scan.number("sound_speed")
    delays_s, start_s = scan.shaped("t0_delays", transmits, elements), scan.shaped("initial_times", transmits)
    if delays_s is not None:
        delays_s = firing_delays(delays_s, scan.shaped("tx_apodizations", transmits, elements))
    lens_s = _lens_delay_s(scan, probe, speed_m_s)
    facts = Facts.of(
        sampling_hz=scan.number("sampling_frequency"),
        centre_hz=centre_hz,
        demodulation_hz=_demodulation_hz(scan) if parts == 2 else None,
        sound_speed_m_s=speed_m_s,
        tx_delays_s=delays_s,
        start_time_s=None if start_s is None or lens_s is None else start_s - _peak_s(scan, transmits) - 2 * lens_s,
        unused_elements=None if receivers is None else np.setdiff1d(np.arange(elements), receivers),
        negate_q=False,
    )
    absent = scan.absent("sampling_frequency", "center_frequency", "sound_speed", "t0_delays", "initial_times")
    gap = gap_of(absent + probe.absent("probe_geometry"))
    return with_positions(Recording(count, shape, parts == 2, frame, facts, gap=gap), positions_m)


def _demodulation_hz(scan: Settings) -> float | None:
    """Return the demodulation frequency. Older files state only the centre frequency, which serves as both."""
    stated_hz = scan.number("demodulation_frequency")
    return scan.number("center_frequency") if stated_hz is None else stated_hz


def _receivers(scan: Settings, transmits: int, channels: int, elements: int) -> NDArray[np.intp] | None:
    """Return the element of each (transmit, channel), or None if the channels are the elements."""
    if (receivers := scan.shaped("rx_aperture_indices", transmits, channels)) is None:
        if channels != elements:
            raise ValueError(f"it has {channels} channels for {elements} elements, and no rx_aperture_indices")
        return None
    if not np.isin(receivers, np.arange(elements)).all():
        raise ValueError(f"rx_aperture_indices must be numbers from 0 to {elements - 1}")
    return receivers.astype(np.intp)


def _peak_s(scan: Settings, transmits: int) -> NDArray[np.float64]:
    """Return each transmit's time from firing to the peak of its two-way pulse, or 0 where the file does not tell."""
    if (stated_s := scan.shaped("t_peak", transmits)) is not None:
        return stated_s
    if (waveforms := scan.array("waveforms_two_way")) is not None:
        return np.array([_envelope_peak_s(waveform) for waveform in waveforms.reshape(transmits, -1)])
    if (numbers := scan.shaped("tx_waveform_indices", transmits)) is None:
        return np.zeros(transmits)
    pulses = {number: scan.array(f"waveforms_two_way/waveform_{number:03.0f}") for number in set(numbers)}
    peaks_s = {number: _envelope_peak_s(pulse.ravel()) for number, pulse in pulses.items() if pulse is not None}
    return np.array([peaks_s.get(number, 0.0) for number in numbers])


def _envelope_peak_s(waveform: NDArray[np.float64]) -> float:
    length = 2 * len(waveform)
    envelope = abs(np.fft.ifft(np.fft.rfft(waveform, length), length))
    return int(envelope[: len(waveform)].argmax()) / WAVEFORM_SAMPLING_HZ


def _lens_delay_s(scan: Settings, probe: Settings, speed_m_s: float | None) -> float | None:
    """Return the time that the lens adds to a one-way path, or None if that needs a setting which the file lacks."""
    thickness_m, lens_m_s = probe.number("lens_thickness"), probe.number("lens_sound_speed")
    if thickness_m and lens_m_s:
        return thickness_m * (1 / lens_m_s - 1 / speed_m_s) if speed_m_s else None
    if periods := scan.number("lens_correction"):
        centre_hz = scan.number("center_frequency")
        return periods / centre_hz if centre_hz else None
    return 0.0
