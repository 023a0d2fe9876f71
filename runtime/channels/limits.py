"""The limits on channel data and on its images."""

MIN_ELEMENTS, MAX_ELEMENTS = 8, 2048
MAX_TRANSMITS = 1024
MIN_SAMPLES = 32  # per transmit and element
MAX_FRAME_SAMPLES = 1 << 28  # transmits x samples x elements
MAX_DELAYS = 1 << 28  # transmits x pixels
MAX_WEIGHTS = 1 << 30  # elements x pixels
MAX_IMAGE_SAMPLES = 1 << 26  # sub-apertures x pixels
MIN_APERTURES, MAX_APERTURES = 2, 8
MAX_F_NUMBER = 10.0
