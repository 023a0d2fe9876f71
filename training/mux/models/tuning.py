"""The tuned constants of MUX-USCT's fixed stages. A checkpoint stores its own, so a new default changes no old model.

Constants that set a tensor's shape are not here, as weights of another shape would not load.
"""

from typing import NamedTuple


class Tuning(NamedTuple):
    """The tuned constants. Periods are of the pulse's centre frequency. `paper` uses only the first three."""

    smoothing_periods: float = 0.45  # the low-pass filter's sigma; it moves the spectral peak to 0.4 x pulse_mhz
    block_periods: float = 5.0
    coefficients_per_period: float = 2.4
    level_scatter_db: float = 3.0  # Tissue varies a good receiver's level this much. Only further loss is corrected.
    earliest_crossing: float = 0.84  # of the crossing time in soft tissue; bone brings a wave early
    latest_crossing: float = 1.09
    slowest_direct_mm_per_us: float = 1.4
    mute_periods: float = 3.0  # Echoes this soon after the direct wave are left to the shallow image.
    widest_angle_deg: float = 50.0  # of incidence; beyond it, total reflection swamps the image
    echo_gain: float = 200.0  # This scales the echo of a fat-muscle boundary to about 1.
    steepest_dip_deg: float = 35.0  # in the shallow image
    direct_cells: float = 5.5  # The direct wave fills the shallow image down to here.
    direct_gain: float = 0.03
    longest_detour_periods: float = 6.0  # Later waves scatter at angles too wide for the cells to resolve.
    band_split: float = 0.4  # of the pulse's frequency, between the low and high bands of forward scattering
    diffraction_gain: float = 20.0


# Checkpoints that store no tuning were all trained with these values, in the order above. They must never change.
UNSTATED = Tuning(0.45, 5.0, 2.4, 3.0, 0.84, 1.09, 1.4, 3.0, 50.0, 200.0, 35.0, 5.5, 0.03, 6.0, 0.4, 20.0)
DEFAULT = Tuning()
