"""The `RcvData` of a Verasonics workspace. Each buffer is (row, channel, frame), and its frames form a ring."""

import logging
import re
from bisect import bisect_left
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.facts import Facts, require_within_limits
from usct_edge.runtime.channels.forms.elements import require_one_row, with_positions
from usct_edge.runtime.channels.forms.recording import Arrays, Recording
from usct_edge.runtime.channels.forms.settings import listed
from usct_edge.runtime.channels.forms.verasonics_sampling import paired_iq
from usct_edge.runtime.channels.forms.verasonics_sequence import Plan, Transmit, coverage, firings_by_frame, plan_of
from usct_edge.runtime.channels.forms.verasonics_workspace import SAVE_ALL, Workspace
from usct_edge.runtime.readers.array_like import Array, verify

NAME = re.compile(r"(?P<prefix>(.*\.)?)RcvData(\{(?P<buffer>\d+)\})?")
MAX_BUFFER_FRAME_VALUES = 1 << 30  # A scanner transfers at most 2 GB at once.

_warn_once = lru_cache(logging.getLogger(__name__).warning)


def find(arrays: Arrays) -> list[str]:
    """Return the receive buffers. An array named RcvData, in no cell and with no `Receive`, is in the plain form."""
    matches = filter(None, map(NAME.fullmatch, arrays))
    return [found[0] for found in matches if found["buffer"] or found["prefix"] + "Receive" in arrays]


def read(arrays: Arrays, name: str) -> Recording:
    """Describe the receive buffer `name`."""
    (found,) = NAME.finditer(name)
    workspace = Workspace(arrays, found["prefix"])
    absent = _absent(workspace)
    require_one_row(workspace.positions, f"; it also has no {listed(absent)}" if absent else "")
    if not workspace.receives.count:
        raise ValueError(f"it has no Receive, which tells where each acquisition lies in RcvData; {SAVE_ALL}")
    buffer = Buffer(workspace, arrays[name], int(found["buffer"] or 1))
    plan, sampling = buffer.plan, buffer.plan.sampling
    transmits = plan.repeats[0]
    require_within_limits(shape := (len(transmits), sampling.samples, len(workspace.positions)))
    if plan.left_out:
        _warn_once(
            f"Each frame of {name} has {plan.left_out} acquisitions that differ from its first in sampling or length, "
            "as those for Doppler do. They are left out."
        )
    numbers = buffer.filled_frames()

    def frame(index: int) -> NDArray[Any]:
        place, repeat = divmod(index, len(plan.repeats))
        return buffer.samples(numbers[place], repeat)

    delays = [transmit[0].delays for transmit in transmits]
    facts = Facts.of(
        sampling_hz=sampling.sampling_hz,
        centre_hz=sampling.centre_hz,
        demodulation_hz=sampling.centre_hz if sampling.is_iq else None,
        sound_speed_m_s=workspace.speed_m_s,
        tx_delays_s=None if any(each is None for each in delays) else np.array(delays) / workspace.frequency_hz,
        start_time_s=_start_times_s(workspace, transmits),
        unused_elements=np.flatnonzero(sum(map(coverage, transmits)) == 0),
    )
    gap = _gap(workspace, facts, transmits)
    recording = Recording(len(numbers) * len(plan.repeats), shape, sampling.is_iq, frame, facts, gap=gap)
    return with_positions(recording, workspace.positions * workspace.unit_m if workspace.unit_m else None)


class Buffer:
    """One receive buffer. Its frames are numbered from 1, and `plan` is that of the first."""

    def __init__(self, workspace: Workspace, array: Array, number: int) -> None:
        if len(array.shape) not in (2, 3) or array.shape[0] * array.shape[1] > MAX_BUFFER_FRAME_VALUES:
            raise ValueError(f"RcvData has the shape {array.shape}, and not (row, channel, frame) within 2 GB a frame")
        self._workspace = workspace
        self._array = array
        self._number = number
        self._firings = firings_by_frame(workspace, number)
        if not self._firings:
            raise ValueError(f"no event both transmits and receives into the buffer {number}")
        self.plan = plan_of(workspace, self._firings[min(self._firings)])
        self._load = lru_cache(1)(self._planned_rows)  # Consecutive repeats lie in the same frame.

    def filled_frames(self) -> list[int]:
        """Return the numbers of the frames that hold data, from the oldest to the newest."""
        verify(self._array)
        numbers = [n for n in sorted(self._firings) if 1 <= n <= (*self._array.shape, 1)[2]]
        resource = self._workspace.settings.under("Resource.RcvBuffer")
        newest = resource.number(f"({self._number}).lastFrame") or resource.number(".lastFrame")
        if not newest or newest < 0:  # A simulation leaves no lastFrame, and fills the frames in order.
            if not numbers or self._is_filled(numbers[-1]):
                return numbers
            return numbers[: bisect_left(numbers, True, key=lambda n: not self._is_filled(n))]
        older, newer = [n for n in numbers if n > newest], [n for n in numbers if n <= newest]
        return older + newer if older and self._is_filled(older[0]) else newer

    def samples(self, number: int, repeat: int) -> NDArray[Any]:
        """Return one repeat of the sequence in a frame, as (transmit, sample, element)."""
        plan, rows = self._load(number)
        values = np.stack([_combined(transmit, rows, plan.sampling.rows) for transmit in plan.repeats[repeat]])
        return paired_iq(values, plan.sampling) if plan.sampling.is_iq else values

    def _is_filled(self, number: int) -> bool:
        return bool(self._rows(number, self.plan).any())

    def _planned_rows(self, number: int) -> tuple[Plan, NDArray[Any]]:
        plan = plan_of(self._workspace, self._firings[number])
        if plan.signature != self.plan.signature:
            raise ValueError(f"frame {number} of RcvData has another pulse sequence than the first frame")
        return plan, self._rows(number, plan)

    def _rows(self, number: int, plan: Plan) -> NDArray[Any]:
        """Return a frame as (row, channel), up to the last row that is in use."""
        acquisitions = [each for repeat in plan.repeats for transmit in repeat for each in transmit]
        first_rows = [row for each in acquisitions for row in each.first_rows]
        end, channels = max(first_rows) + plan.sampling.rows, max(each.channels.max() for each in acquisitions)
        if min(first_rows) < 0 or end > self._array.shape[0] or channels > self._array.shape[1]:
            raise ValueError(
                f"Receive and Trans describe {end:,} rows of {channels} channels, but RcvData has the shape "
                f"{self._array.shape}; save RcvData as VSX leaves it"
            )
        return np.asarray(self._array[(slice(end), slice(None), number - 1)[: len(self._array.shape)]])


def _combined(transmit: Transmit, rows: NDArray[Any], length: int) -> NDArray[np.float32]:
    """Return a transmit's (row, element) values. An element that several of its apertures share gets their mean."""
    parts, total = len(transmit[0].first_rows), coverage(transmit).clip(1)
    values = np.zeros((length, parts, len(total)), np.float32)
    for acquisition in transmit:
        gains = (np.sign(acquisition.weights) / total).astype(np.float32)
        for part, first in enumerate(acquisition.first_rows):
            values[:, part] += rows[first : first + length, acquisition.channels - 1] * gains
    return values.reshape(length * parts, -1)


def _start_times_s(workspace: Workspace, transmits: list[Transmit]) -> list[float] | None:
    """Return each first sample's time, less the time that the pulse's length and the lens add to every echo."""
    waveforms = {transmit[0].waveform for transmit in transmits}
    peaks_s = {waveform: peak_s for waveform in waveforms if (peak_s := workspace.peak_s(waveform)) is not None}
    if len(peaks_s) < len(waveforms) or (lens_s := workspace.lens_delay_s) is None:
        return None
    return [
        first.start_periods / workspace.frequency_hz - peaks_s[first.waveform] - 2 * lens_s for first, *_ in transmits
    ]


def _absent(workspace: Workspace) -> list[str]:
    """Return the variables and fields that the workspace lacks, of those that `Facts` can replace."""
    is_present = {
        "TX": workspace.txs.count,
        "Event": workspace.events.count or workspace.txs.count == 1,
        "TW.peak": workspace.peak_s(1) is not None,
        "Resource.Parameters.speedOfSound": workspace.speed_m_s,
        "Trans.units": workspace.unit_m or not workspace.speed_m_s,
    }
    return [name for name, present in is_present.items() if not present]


def _gap(workspace: Workspace, facts: Facts, transmits: list[Transmit]) -> str:
    """Return the sentences that say what the workspace lacks, and what the user needs in order to supply it."""
    sentences = [f"The workspace has no {listed(_absent(workspace) or ['TX.Delay, TX.Apod or TW.peak for a firing'])}."]
    if facts.tx_delays_s is None:
        sentences.append(f"A frame has {len(transmits)} transmits, and each needs its angle or its delays.")
    if facts.start_time_s is None:
        start_s = transmits[0][0].start_periods / workspace.frequency_hz
        sentences.append(
            f"start_time_s is {start_s:.4g}, less the pulse's time to its peak and twice the lens's delay."
        )
    return " ".join([*sentences, f"To have the missing values read, {SAVE_ALL}."])
