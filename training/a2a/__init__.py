"""A2A, the denoiser of synthetic-aperture IQ: its networks, its fitting, its scenes and its scores."""
