"""The transmits in one frame of a Verasonics receive buffer, from `Event`, `Receive` and `TX`."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.forms.elements import firing_delays
from usct_edge.runtime.channels.forms.verasonics_sampling import INTERLEAVED, Sampling, sampling_of
from usct_edge.runtime.channels.forms.verasonics_workspace import Workspace

SAME_PERIODS = 0.02  # Two transmits are the same wave if their delays agree this well.
INTERLEAVE_TOLERANCE = 0.3  # in samples. The transmit clock cannot always delay by exactly one.


class Firing(NamedTuple):
    """The numbers of one event's `Receive` and `TX`. The `TX` is None if the workspace does not tell it."""

    receive: int
    tx: int | None


@dataclass(frozen=True)
class Acquisition:
    """One record of all channels in a buffer's frame."""

    first_rows: tuple[int, ...]  # zero-based; an interleaved record has two parts, with the earlier samples first
    channels: NDArray[np.intp]  # (element,), numbered from 1
    weights: NDArray[np.float64]  # (element,): Receive.Apod, which is 0 where an element does not receive
    start_periods: float  # from the transmit's time 0 to the first sample
    delays: NDArray[np.float64] | None  # (element,), in periods, with NaN where an element does not fire
    waveform: int | None
    wave: Hashable  # It is equal for acquisitions that are known to have the same transmit.

    @property
    def signature(self) -> Hashable:
        """A value that is equal for acquisitions that record the same transmit in the same way."""
        return self.wave, self.start_periods, self.channels.tobytes(), self.weights.tobytes()


Transmit = list[Acquisition]  # one wave, which is fired once for each receive aperture


class Plan(NamedTuple):
    """The content of one frame of a buffer. A sequence that repeats in it gives one image for each repeat."""

    sampling: Sampling
    repeats: list[list[Transmit]]
    left_out: int  # the number of acquisitions that are sampled in another way than the first

    @property
    def signature(self) -> Hashable:
        """A value that is equal for frames that have the same pulse sequence."""
        return self.sampling, len(self.repeats), tuple(map(_signature, self.repeats[0]))


def firings_by_frame(workspace: Workspace, buffer: int) -> dict[int, list[Firing]]:
    """Return the firings that fill each frame of a buffer, by the frame's number."""
    receives, events = workspace.receives, workspace.events
    if events.count:
        received = [(n, int(events.number(n, "rcv") or 0)) for n in range(1, events.count + 1)]
        firings = [Firing(rcv, tx) for n, rcv in received if rcv and (tx := int(events.number(n, "tx") or 0))]
    else:
        firings = [Firing(n, 1 if workspace.txs.count == 1 else None) for n in range(1, receives.count + 1)]
    frames = defaultdict(list)
    for firing in firings:
        if (receives.number(firing.receive, "bufnum") or 1) == buffer:
            frames[int(receives.required(firing.receive, "framenum"))].append(firing)
    return dict(frames)


def plan_of(workspace: Workspace, firings: list[Firing]) -> Plan:
    """Return what the firings of one frame leave in it."""
    by_row = defaultdict(list)
    for firing in firings:
        by_row[int(workspace.receives.required(firing.receive, "startSample")) - 1].append(firing)
    rows = sorted(by_row)
    samplings = [sampling_of(workspace, by_row[row][0].receive) for row in rows]
    sampling = samplings[0]
    kept = [row for row, other in zip(rows, samplings, strict=True) if other == sampling]
    acquisitions = [_accumulated([_acquisition(workspace, each, row) for each in by_row[row]]) for row in kept]
    if sampling.mode == INTERLEAVED:
        if len(acquisitions) % 2:
            raise ValueError(f"{INTERLEAVED} needs pairs of acquisitions, but a frame has {len(acquisitions)}")
        pairs = zip(acquisitions[::2], acquisitions[1::2], strict=True)
        acquisitions = [_interleaved(*pair, workspace.frequency_hz / sampling.rate_hz) for pair in pairs]
    return Plan(sampling, _repeats(_merged(acquisitions)), len(rows) - len(kept))


def _acquisition(workspace: Workspace, firing: Firing, row: int) -> Acquisition:
    receives, txs = workspace.receives, workspace.txs
    channels = workspace.channels(receives, firing.receive)
    weights = workspace.by_element(receives, firing.receive, "Apod")
    delays, waveform = None, None
    wave: Hashable = ("row", row) if firing.tx is None else firing.tx
    if firing.tx is not None and txs.count:
        waveform = int(txs.number(firing.tx, "waveform") or 1)
        stated, apodization = (workspace.by_element(txs, firing.tx, field) for field in ("Delay", "Apod"))
        if stated is not None and apodization is not None:
            delays = firing_delays(stated, apodization)
            wave = waveform, stated.tobytes(), apodization.tobytes()
    if weights is None:
        weights = (channels > 0).astype(float)
    start_periods = 2 * receives.required(firing.receive, "startDepth")
    return Acquisition((row,), channels, weights, start_periods, delays, waveform, wave)


def _lags(first: Acquisition, second: Acquisition) -> NDArray[np.float64]:
    """Return how many periods later the first transmit fires than the second, at the elements that fire in both."""
    if first.delays is None or second.delays is None:
        return np.empty(0)
    lags = first.delays - second.delays
    return lags[~np.isnan(lags)]


def _accumulated(acquisitions: list[Acquisition]) -> Acquisition:
    """Return the one acquisition that firings into the same rows leave, as in averaging or pulse inversion."""
    first = acquisitions[0]
    for other in acquisitions[1:]:
        lags = _lags(first, other)
        is_disjoint = first.delays is not None and other.delays is not None and not lags.size
        if is_disjoint or (abs(lags) > SAME_PERIODS).any() or (first.channels != other.channels).any():
            raise ValueError(
                "it accumulates or overwrites different transmits or apertures in the same rows of RcvData, so they "
                "cannot be told apart; give each its own Receive.acqNum"
            )
    return replace(first, weights=np.where(first.weights, first.weights, sum(abs(a.weights) for a in acquisitions)))


def _interleaved(first: Acquisition, second: Acquisition, sample_periods: float) -> Acquisition:
    """Join two acquisitions at half the rate. The one that fires a sample later holds the earlier samples."""
    lags = _lags(first, second) / sample_periods
    if (abs(abs(lags) - 1) > INTERLEAVE_TOLERANCE).any():
        raise ValueError(f"the transmits of an {INTERLEAVED} pair do not differ by half the ADC's sampling period")
    if (lags < 0).any():
        first, second = second, first
    return replace(first, first_rows=first.first_rows + second.first_rows)


def _merged(acquisitions: list[Acquisition]) -> list[Transmit]:
    """Group the acquisitions by transmit. One joins the last firing of its wave if it adds receiving elements."""
    transmits: list[Transmit] = []
    latest: dict[Hashable, Transmit] = {}
    for acquisition in acquisitions:
        key = acquisition.wave, acquisition.start_periods
        if key not in latest or not acquisition.weights[coverage(latest[key]) == 0].any():
            latest[key] = []
            transmits.append(latest[key])
        latest[key].append(acquisition)
    return transmits


def coverage(transmit: Transmit) -> NDArray[np.float64]:
    """Return each element's total receive weight over the acquisitions of a transmit."""
    return np.sum([abs(acquisition.weights) for acquisition in transmit], 0)


def _signature(transmit: Transmit) -> Hashable:
    return tuple(acquisition.signature for acquisition in transmit)


def _repeats(transmits: list[Transmit]) -> list[list[Transmit]]:
    """Split the transmits into the shortest sequence that they repeat, as in a high-frame-rate superframe."""
    signatures, count = list(map(_signature, transmits)), len(transmits)
    length = next(n for n in range(1, count + 1) if count % n == 0 and signatures[n:] == signatures[: count - n])
    return [transmits[first : first + length] for first in range(0, count, length)]
