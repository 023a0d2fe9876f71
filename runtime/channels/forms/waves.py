"""What UFF and PICMUS share: data of (frame, wave, channel, sample), and a clock that is tied to the origin."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.channels.facts import Facts, require_within_limits
from usct_edge.runtime.channels.forms.recording import Recording, as_complex
from usct_edge.runtime.readers.array_like import Array, verify


def frame_shape(array: Array) -> tuple[int, int, int]:
    """Return a frame's (transmit, sample, element). MATLAB leaves out the frame and wave axes if they have length 1."""
    if not 2 <= len(array.shape) <= 4:
        raise ValueError(f"its data has the shape {array.shape}, and not (frame, wave, channel, sample)")
    transmits, elements, samples = (1, *array.shape)[-3:]
    require_within_limits(shape := (transmits, samples, elements))
    return shape


def timing(delays_s: ArrayLike | None, initial_time_s: float | None) -> dict[str, NDArray[np.float64]]:
    """Return the `Facts` for (transmit, element) delays and a first sample's time, which are on the file's clock.

    Time 0 moves to each wave's first firing, so that the start times also suit angles that a user states.
    """
    if delays_s is None:
        return {}
    first_s = np.fmin.reduce(delays_s := np.asarray(delays_s, float), 1)
    start = {} if initial_time_s is None else {"start_time_s": initial_time_s - first_s}
    return {"tx_delays_s": delays_s - first_s[:, None], **start}


def recording_of(real: Array, imaginary: Array | None, facts: Facts, initial_time_s: float | None) -> Recording:
    """Describe RF, or IQ that was demodulated on a clock which reads `initial_time_s` at the first sample."""
    shape = frame_shape(real)
    parts = [real] if imaginary is None else [real, imaginary]
    if parts[-1].shape != real.shape:
        raise ValueError(f"its real part has the shape {real.shape}, but its imaginary part has {parts[-1].shape}")
    for part in parts:
        verify(part)
    has_frames = len(real.shape) == 4
    rotation = np.complex64(np.exp(2j * np.pi * (facts.demodulation_hz or 0) * (initial_time_s or 0)))

    def frame(index: int) -> NDArray[Any]:
        stored = [np.asarray(part[index if has_frames else ...]) for part in parts]
        values = stored[0] if imaginary is None else as_complex(*stored) * rotation
        return values.reshape(shape[0], shape[2], shape[1]).swapaxes(1, 2)

    return Recording(real.shape[0] if has_frames else 1, shape, imaginary is not None, frame, facts)
