"""The constants that define a map's uncertainty."""

OUTPUT = "uncertainty_m_s"  # the name of the graph's output
COVERAGE = 0.9  # At this share of the pixels, the map's error is within its uncertainty.
GUESS_ABOVE_M_S = 40.0  # An error of this size could hide a lesion, or make one.
