"""Checks that a frame is raw RF within the ADC's range. Processed or clipped data gives a plausible but wrong map."""

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.models.mux.health import Diagnosis

CLIPPED_SAMPLES = 3  # A pulse can put two equal samples on its peak, but no more.
MIN_WRAP_STEP = 0.6  # as a share of the range of the samples
MAX_PULSE_SLOPE = 5.5  # in ranges per period; a Ricker pulse reaches 4.2
MIN_UNDERSHOOT = 0.05  # as a share of the pulse's peak; a raw pulse undershoots by a third
MAX_CONSTANT = 0.85  # Noise of half an ADC count leaves 0.68 of the samples at the baseline.
MIN_STEPS = 15_000  # A noise-free ADC needs this many steps up to the peak to keep the echoes.
MAX_CROSSING_DB = 4.0  # Tissue focuses some rays, but does not strengthen a whole path.


def diagnose(traces: NDArray[np.float64], crossing_db: float, period: float) -> Diagnosis | None:
    """Return a diagnosis if the data is rectified, clipped, wrapped, gain-compensated, coarsely quantised or padded.

    `traces` is (trace, time), from the receivers nearest the live sources. `crossing_db` is the level of the waves
    that reach the other probe, relative to free space. `period` is the pulse's period in samples. The result is
    None if no fault is found.
    """
    if not len(traces):
        return None
    late = np.sort(traces[:, 2 * traces.shape[1] // 3 :], 1)
    baseline = late[:, late.shape[1] // 2, None]
    high, low = traces.max(), traces.min()
    swings = sorted([high - baseline.mean(), baseline.mean() - low])
    if swings[0] <= MIN_UNDERSHOOT * swings[1]:
        return Diagnosis(
            Code.NOT_RAW, "the pulse swings one way only, as in rectified or envelope data", "pass the raw RF samples"
        )
    if (traces == (high if high - baseline.mean() >= swings[1] else low)).sum(1).max() >= CLIPPED_SAMPLES:
        return Diagnosis(
            Code.CLIPPED, "the direct wave is clipped", "lower the receive gain until it fits the ADC's range"
        )
    steps = abs(np.diff(traces))
    if steps.max() > max(MIN_WRAP_STEP, MAX_PULSE_SLOPE / period) * (high - low):
        return Diagnosis(
            Code.OVERFLOW,
            "the direct wave jumps across the whole range in one sample, so its integers wrapped around",
            "lower the receive gain, or scale the samples to fit before they are converted",
        )
    if crossing_db > MAX_CROSSING_DB:
        return Diagnosis(
            Code.NOT_RAW,
            f"the crossing waves are {crossing_db:.0f} dB too strong for the direct ones",
            "pass raw samples, with one gain on every path and no time-gain compensation or compression",
        )
    if (share := (late == baseline).mean()) > MAX_CONSTANT:
        if steps[steps > 0].min() * MIN_STEPS > swings[1]:
            return Diagnosis(
                Code.TOO_FEW_BITS,
                f"{share:.0%} of the late samples do not move, so the deep echoes were rounded away",
                "use more bits or gain, or let the noise reach half a count",
            )
        if share == 1:
            return Diagnosis(
                Code.NOT_RAW,
                "the record ends in padding, so the deep echoes were never recorded",
                "record the whole trace",
            )
    return None
