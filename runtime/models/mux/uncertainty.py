"""What a map's uncertainty means."""

OUTPUT = "uncertainty_m_s"  # its name in the graph
COVERAGE = 0.9  # The truth lies within the uncertainty of the map at this share of the pixels.
GUESS_ABOVE_M_S = 40.0  # An error of this size could hide a lesion, or make one.
