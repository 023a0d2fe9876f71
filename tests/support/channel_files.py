"""One simulated scan, written as each scanner's software would save it."""

from dataclasses import dataclass, field

import h5py
import hdf5plugin
import numpy as np
from scipy.io import savemat

from tests.support import echoes
from tests.support.echoes import CENTRE_HZ, SPEED_M_S, WAVELENGTH_M

ANGLES_RAD = np.array([-0.12, 0.02, 0.15])
RECORD_S = 20e-6
START_S = 4.13e-6  # This is not a whole number of periods, so the phase reference of IQ matters.
PEAK_S, LENS_S = 1.3 / CENTRE_HZ, 1.7 / CENTRE_HZ  # the pulse's time to its peak, and one pass through the lens
COUNTS = 600  # ADC counts for each unit of the simulator


@dataclass
class Scan:
    """The waves are plane at `angles_rad`, unless they are spherical from `sources_m`. Positions are x + iz."""

    elements_m: np.ndarray = field(default_factory=echoes.array_m)
    sources_m: np.ndarray | None = None
    fires: np.ndarray | bool = True  # (transmit, element)
    angles_rad: np.ndarray = field(default_factory=ANGLES_RAD.copy)
    pulse_s: float = echoes.PULSE_S
    _signals: dict = field(default_factory=dict)

    @property
    def crossings_s(self):
        """When each wave passes each element. A plane wave passes the origin at 0, and a spherical one its source."""
        if self.sources_m is None:
            return (self.elements_m * np.exp(1j * self.angles_rad[:, None])).imag / SPEED_M_S
        sources_m = self.sources_m[:, None]
        return np.where(sources_m.imag > 1e-9, -1, 1) * abs(self.elements_m - sources_m) / SPEED_M_S

    @property
    def first_s(self):
        return np.where(self.fires, self.crossings_s, np.inf).min(1)

    @property
    def delays_s(self):
        return np.where(self.fires, self.crossings_s - self.first_s[:, None], np.nan)

    @property
    def xyz_m(self):
        return np.stack([self.elements_m.real, 0 * self.elements_m.real, self.elements_m.imag], 1)

    def analytic(self, times_s):
        """The signal at times that count from each transmit's first firing, with one count of noise."""
        if (key := times_s.tobytes()) not in self._signals:
            signal = echoes.analytic(self.elements_m, self.delays_s, times_s, pulse_s=self.pulse_s)
            self._signals[key] = signal + np.random.default_rng(0).normal(size=signal.shape) / COUNTS
        return self._signals[key]

    def sampled(self, start_s, is_iq, clock_s=0.0):
        """RF or IQ from `start_s`, and its rate. The demodulator's clock reads `clock_s` at the first sample."""
        sampling_hz = (2 if is_iq else 4) * CENTRE_HZ
        times_s = np.arange(round(RECORD_S * sampling_hz)) / sampling_hz
        signal = self.analytic(np.reshape(start_s, (-1, 1)) + times_s)
        if not is_iq:
            return signal.real.astype(np.float32), sampling_hz
        return (signal * np.exp(-2j * np.pi * CENTRE_HZ * (clock_s + times_s))[:, None]).astype("c8"), sampling_hz


def save_hdf5(path, datasets, without=()):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            if not any(part in name for part in without):
                file.create_dataset(name, data=values, **(hdf5plugin.Blosc() if name.endswith("raw_data") else {}))
    return path


def save_plain(folder, scan, is_iq=False):
    channels, sampling_hz = scan.sampled(START_S, is_iq)
    facts = {"sampling_hz": sampling_hz, "centre_hz": CENTRE_HZ, "sound_speed_m_s": SPEED_M_S, "start_time_s": START_S}
    facts |= {"element_x_m": scan.elements_m.real, "element_z_m": scan.elements_m.imag, "tx_delays_s": scan.delays_s}
    np.savez(folder / "plain.npz", channels=channels, demodulation_hz=CENTRE_HZ * is_iq, **facts)
    return folder / "plain.npz"


def save_picmus(folder, scan, is_iq=False, without=(), **changes):
    channels, sampling_hz = scan.sampled(START_S - scan.first_s, is_iq, START_S)
    datasets = {"data/real": channels.real.swapaxes(1, 2), "data/imag": channels.imag.swapaxes(1, 2)}
    datasets |= {"angles": scan.angles_rad, "probe_geometry": scan.xyz_m.T, "sound_speed": [SPEED_M_S]}
    datasets |= {"initial_time": [START_S], "sampling_frequency": [sampling_hz]}
    datasets |= {"modulation_frequency": [CENTRE_HZ * is_iq], **changes}
    named = {f"US/US_DATASET0000/{name}": np.float32(values) for name, values in datasets.items()}
    return save_hdf5(folder / "picmus.hdf5", named, without)


def uff_waves(scan, is_iq):
    """The data as (wave, channel, sample), its rate, and each wave's source distance, azimuth and delay."""
    if scan.sources_m is None:
        distances_m, azimuths_rad, origin_s = np.full(len(scan.angles_rad), np.inf), scan.angles_rad, 0
    else:
        distances_m, azimuths_rad = abs(scan.sources_m), np.arctan2(scan.sources_m.real, scan.sources_m.imag)
        origin_s = np.where(scan.sources_m.imag < 0, 1, -1) * distances_m / SPEED_M_S
    # The samples' clock starts at the first firing, less the time that the pulse and the lens add.
    late_s = PEAK_S + 2 * LENS_S
    channels, sampling_hz = scan.sampled(START_S - late_s, is_iq, START_S)
    waves = zip(distances_m, azimuths_rad, scan.first_s - origin_s - late_s, strict=True)
    return channels.swapaxes(1, 2), sampling_hz, [tuple(map(float, wave)) for wave in waves]


def save_uff(folder, scan, is_iq=False, without=(), has_apodization=False, changes=()):
    """As USTB's MATLAB writer saves it: in single precision, with no wavefront, and without leading axes of 1."""
    data, sampling_hz, waves = uff_waves(scan, is_iq)
    data = data[0] if len(data) == 1 else data
    datasets = {"data/real": data.real, "data/imag": data.imag} if is_iq else {"data": data}
    datasets |= {"sampling_frequency": sampling_hz, "initial_time": START_S, "sound_speed": SPEED_M_S}
    datasets |= {"modulation_frequency": CENTRE_HZ * is_iq, "pulse/center_frequency": CENTRE_HZ}
    datasets["probe/geometry"] = np.pad(scan.xyz_m.T, ((0, 4), (0, 0)))
    for n, (distance_m, azimuth_rad, delay_s) in enumerate(waves):
        wave = {"source/distance": distance_m, "source/azimuth": azimuth_rad, "source/elevation": 0, "delay": delay_s}
        if has_apodization:
            wave["apodization/apodization_vector"] = scan.fires[n][:, None]
        group = "sequence" if len(waves) == 1 else f"sequence/sequence_{n + 1:04}"
        datasets |= {f"{group}/{name}": value for name, value in wave.items()}
    named = {f"channel_data/{name}": np.atleast_2d(np.float32(v)) for name, v in (datasets | dict(changes)).items()}
    return save_hdf5(folder / "ustb.uff", named, without)


def zea_fields(scan, is_iq=False):
    """The raw data, `scan` and `probe` that `zea.File.create` takes."""
    thickness_m = LENS_S / (1 / 1000 - 1 / SPEED_M_S)
    starts_s = START_S + 0.31e-6 * np.arange(len(scan.delays_s))
    channels, sampling_hz = scan.sampled(starts_s - PEAK_S - 2 * LENS_S, is_iq)
    raw_data = np.stack([channels.real, channels.imag][: 1 + is_iq], -1)[None]
    since_peak_s = np.arange(400) / 250e6 - PEAK_S
    pulse = np.exp(-((since_peak_s * 2 * CENTRE_HZ / 1.1) ** 2)) * np.sin(2 * np.pi * CENTRE_HZ * since_peak_s)
    settings = {"sampling_frequency": sampling_hz, "center_frequency": CENTRE_HZ, "demodulation_frequency": CENTRE_HZ}
    settings |= {"sound_speed": SPEED_M_S, "initial_times": starts_s, "t0_delays": np.nan_to_num(scan.delays_s)}
    settings |= {"tx_apodizations": ~np.isnan(scan.delays_s), "waveforms_two_way": [pulse] * len(starts_s)}
    probe = {"probe_geometry": scan.xyz_m, "lens_thickness": thickness_m, "lens_sound_speed": 1000}
    return raw_data, *({name: np.float32(value) for name, value in group.items()} for group in (settings, probe))


def save_zea(folder, scan, is_iq=False, without=(), is_older=False, receivers=None, changes=()):
    raw_data, settings, probe = zea_fields(scan, is_iq)
    if receivers is not None:
        raw_data = np.take_along_axis(raw_data, receivers[None, :, None, :, None], 3)
        settings["rx_aperture_indices"] = receivers
    if is_older:
        del settings["demodulation_frequency"]
        pulses = settings.pop("waveforms_two_way")
        settings |= {"waveforms_two_way/waveform_000": pulses[0], "tx_waveform_indices": [0] * len(pulses)}
        settings |= {"probe_geometry": probe["probe_geometry"], "lens_correction": LENS_S * CENTRE_HZ}
    track = "" if is_older else "tracks/track_0/"
    datasets = {f"{track}scan/{name}": value for name, value in (settings | dict(changes)).items()}
    datasets |= {} if is_older else {f"probe/{name}": value for name, value in probe.items()}
    return save_hdf5(folder / "zea.hdf5", {f"{track}data/raw_data": raw_data, **datasets}, without)


# Each mode's decimSampleRate in multiples of the centre frequency, and its quadDecim.
MODES = {"NS200BW": (4, 1), "NS200BWI": (4, 1), "BS100BW": (4, 2), "BS67BW": (4 / 3, 1), "BS50BW": (4, 4)}
MODES["custom"] = 5, 1


def workspace(scan, mode="NS200BW", units="mm", apertures=None, gains=(1,), repeats=1, probe_hz=CENTRE_HZ):
    """A Verasonics workspace as VSX leaves it. A list of dicts is an array of structs, and a tuple is a cell.

    `apertures` are the first elements of a multiplexer's 20-channel apertures. Each frame has one of the `gains`.
    """
    rng = np.random.default_rng(0)
    elements, (multiple, decimation) = len(scan.elements_m), MODES[mode]
    rate_hz, unit_m = multiple * CENTRE_HZ, 1e-3 if units == "mm" else SPEED_M_S / probe_hz
    trans = {"frequency": probe_hz / 1e6, "units": units, "spacing": 0.3e-3 / WAVELENGTH_M}
    trans |= {
        "ElementPos": np.pad(scan.xyz_m / unit_m, ((0, 0), (0, 2))),
        "lensCorrection": LENS_S * SPEED_M_S / unit_m,
    }
    if apertures is None:
        columns, wiring = elements + 4, rng.permutation(elements + 4)[:elements, None] + 1
        trans["Connector"] = wiring
    else:
        columns, offsets = 20, np.arange(elements)[:, None] - np.arange(elements - 19)
        wiring = (np.arange(elements)[:, None] % 20 + 1) * ((offsets >= 0) & (offsets < 20))
        # The last aperture connects every element, as a stand-in for a transmit aperture.
        trans["HVMux"] = {"ApertureES": np.hstack([wiring, np.arange(elements)[:, None] % 20 + 1])}
    ticks = np.arange(2 * round(RECORD_S * rate_hz / 2))
    ticks = ticks[ticks % (2 * decimation) < 2]
    lags = (1, 0) if mode == "NS200BWI" else (0,)  # The first of an interleaved pair fires one sample late.
    times_s = START_S - PEAK_S - 2 * LENS_S + ticks[:: len(lags)] / rate_hz
    signals = {lag: COUNTS * scan.analytic(times_s - lag / rate_hz).real for lag in lags}
    txs, firings, records = [], [], []
    for transmit, delays_s in enumerate(scan.delays_s):
        for lag in lags:
            delay, apod = np.nan_to_num(delays_s + lag / rate_hz) * probe_hz, 1.0 * ~np.isnan(delays_s)
            txs.append({"waveform": 1, "Delay": delay, "Apod": apod, "aperture": wiring.shape[1] + bool(apertures)})
        for first in apertures or (0,):
            for place, lag in enumerate(lags):
                channels = wiring[:, first]
                records.append(np.zeros((len(times_s), columns)))
                records[-1][:, channels[channels > 0] - 1] = signals[lag][transmit][:, channels > 0]
                firings.append((transmit * len(lags) + place + 1, first + 1, np.ones((channels > 0).sum())))
    receives, events = [], []
    for frame in range(1, len(gains) + 1):
        for n, (tx, aperture, apod) in enumerate(firings * repeats):
            receive = {"Apod": apod, "aperture": aperture, "startDepth": START_S * probe_hz / 2, "mode": 0}
            receive |= {"bufnum": 1, "framenum": frame, "acqNum": n + 1, "sampleMode": mode, "quadDecim": decimation}
            receive |= {"decimSampleRate": rate_hz / 1e6, "samplesPerWave": rate_hz / probe_hz / decimation / len(lags)}
            receives.append(receive | {"startSample": n * len(times_s) + 1, "endSample": (n + 1) * len(times_s)})
            events.append({"info": "Acquire", "tx": tx, "rcv": len(receives)})
        events.append({"info": "Reconstruct", "tx": 0, "rcv": 0})
    rows = np.vstack([*(np.vstack(records) / (1 + repeat) for repeat in range(repeats)), np.zeros((64, columns))])
    data = (rows[..., None] * gains).round().astype(np.int16)
    resource = {"Parameters": {"speedOfSound": SPEED_M_S}, "RcvBuffer": [{"lastFrame": len(gains)}]}
    variables = {"RcvData": (data if len(gains) > 1 else data[..., 0],), "Trans": trans, "Resource": resource}
    return variables | {"Receive": receives, "Event": events, "TX": txs, "TW": {"peak": PEAK_S * probe_hz}}


def save_workspace(folder, variables, version="7"):
    path = folder / "workspace.mat"
    if version == "7.3":
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, value in variables.items():
                _write_7_3(file, name, value)
    else:
        savemat(path, {name: _for_scipy(value) for name, value in variables.items()}, do_compression=version == "7")
    return path


def save_verasonics(folder, scan, is_iq=False):
    return save_workspace(folder, workspace(scan, "BS100BW" if is_iq else "NS200BW"))


def _for_scipy(value):
    if isinstance(value, dict):
        return _for_scipy([value])
    if isinstance(value, list):
        return np.array([tuple(map(_for_scipy, each.values())) for each in value], [(name, "O") for name in value[0]])
    if isinstance(value, tuple):
        return np.fromiter(value, object)
    return value


def _write_7_3(group, name, value):
    def references(values):
        store = group.file.require_group("#refs#")
        return np.array([[_write_7_3(store, str(len(store)), each).ref] for each in values], h5py.ref_dtype)

    if isinstance(value, dict | list):
        structs = [value] if isinstance(value, dict) else value
        item, kind = group.create_group(name), "struct"
        for key, first in structs[0].items():
            if len(structs) == 1:
                _write_7_3(item, key, first)
            else:
                item[key] = references(each[key] for each in structs)
    elif isinstance(value, tuple):
        item, kind = group.create_dataset(name, data=references(value)), "cell"
    elif isinstance(value, str):
        item, kind = group.create_dataset(name, data=np.uint16([[ord(letter)] for letter in value])), "char"
    elif np.size(value):
        item, kind = group.create_dataset(name, data=np.atleast_2d(value).T), "double"
    else:
        item, kind = group.create_dataset(name, data=np.uint64([0, 0])), "double"
        item.attrs["MATLAB_empty"] = 1
    item.attrs["MATLAB_class"] = np.bytes_(kind)
    return item
