"""The export criteria of the denoiser, for graphs that take IQ and for those that take channel data."""
