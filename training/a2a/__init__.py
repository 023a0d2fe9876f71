"""A2A, the denoiser for synthetic-aperture IQ: networks, fitting, simulation and scoring."""
