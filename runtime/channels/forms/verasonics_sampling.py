"""The sampling modes of a Verasonics `Receive`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.forms.recording import as_complex
from usct_edge.runtime.channels.forms.settings import as_text
from usct_edge.runtime.channels.forms.verasonics_workspace import Workspace

INTERLEAVED, BAND_PASS, CUSTOM = "NS200BWI", "BS67BW", "custom"
PAIRED = {"BS100BW": 2, "BS50BW": 4}  # These keep one pair of samples in this many, which is Receive.quadDecim.
MODES = "NS200BW", INTERLEAVED, BAND_PASS, *PAIRED, CUSTOM
PADDING = 32  # These zeros keep the start of a record from wrapping around to its end in an FFT.


class Sampling(NamedTuple):
    """How one acquisition was sampled."""

    mode: str
    rate_hz: float  # of the RF, before pairs are dropped and after acquisitions are interleaved
    centre_hz: float
    rows: int  # in RcvData

    @property
    def is_iq(self) -> bool:
        """Whether the rows are pairs, which give I and Q."""
        return self.mode in PAIRED

    @property
    def sampling_hz(self) -> float:
        """The rate of a transmit's samples in the plain form."""
        return self.rate_hz / (2 * PAIRED[self.mode]) if self.is_iq else self.rate_hz

    @property
    def samples(self) -> int:
        """The number of a transmit's samples in the plain form."""
        if self.is_iq:
            return self.rows // 2
        return 2 * self.rows if self.mode == INTERLEAVED else self.rows


def sampling_of(workspace: Workspace, receive: int) -> Sampling:
    """Return the sampling of one `Receive`."""
    receives = workspace.receives
    mode = as_text(receives.vector(receive, "sampleMode")) or _older_mode(workspace, receive)
    if mode not in MODES:
        raise ValueError(f"Receive({receive}) has the sampleMode {mode!r}, which is not one of {', '.join(MODES)}")
    if rate_mhz := receives.number(receive, "decimSampleRate"):
        rate_hz = 1e6 * rate_mhz
    else:
        stored_hz = receives.required(receive, "samplesPerWave") * workspace.frequency_hz
        rate_hz = stored_hz * (2 if mode == INTERLEAVED else PAIRED.get(mode, 1))
    # Each named mode ties its rate to the centre of the receive filter, which is Receive.demodFrequency.
    centre_hz = {CUSTOM: workspace.frequency_hz, BAND_PASS: 0.75 * rate_hz}.get(mode, rate_hz / 4)
    rows = int(receives.required(receive, "endSample") - receives.required(receive, "startSample")) + 1
    return Sampling(mode, rate_hz, centre_hz, rows)


def _older_mode(workspace: Workspace, receive: int) -> str:
    """Return the mode of a `Receive` that names none. With one or two samples a period, those samples are pairs."""
    receives = workspace.receives
    decimation = receives.number(receive, "quadDecim") or 4 / receives.required(receive, "samplesPerWave")
    return next((mode for mode, factor in PAIRED.items() if abs(decimation / factor - 1) < 0.1), CUSTOM)


def paired_iq(rows: NDArray[np.float32], sampling: Sampling) -> NDArray[np.complex64]:
    """Return (transmit, sample, element) IQ from (transmit, row, element) pairs of RF samples.

    The first of a pair is I. The second is taken a quarter of a period later, so it is -Q at that later time, and is
    interpolated back to the time of I.
    """
    from scipy import fft  # Importing SciPy is slow.

    samples = sampling.samples
    length = fft.next_fast_len(samples + PADDING, real=True)
    lag = sampling.sampling_hz / sampling.rate_hz  # in samples of IQ
    shift = np.exp(-2j * np.pi * lag * fft.rfftfreq(length)).astype(np.complex64)[:, None]
    q = fft.irfft(fft.rfft(rows[:, 1::2], length, 1) * -shift, length, 1)
    return as_complex(rows[:, : 2 * samples : 2], q[:, :samples])
