"""The limits on A2A's frames and settings."""

from usct_edge.runtime.channels import limits

MIN_APERTURES, MAX_APERTURES = limits.MIN_APERTURES, limits.MAX_APERTURES
MAX_TRANSMITS = 256  # in a beamformed stack, which is grouped into at most MAX_APERTURES
MAX_SAMPLES = limits.MAX_IMAGE_SAMPLES  # N x H x W, such as 4 x 4096 x 4096, which needs about 6 GB
DYNAMIC_RANGE_DB = 60.0
WIDEST_RANGE_DB = 120.0
