"""The limits on A2A's frames and settings."""

MIN_APERTURES, MAX_APERTURES = 2, 8
MAX_SAMPLES = 1 << 26  # N x H x W, such as 4 x 4096 x 4096, which needs about 6 GB
DYNAMIC_RANGE_DB = 60.0
WIDEST_RANGE_DB = 120.0
