"""Putting the beamformer into a denoiser's graph, so that a GPU takes channel data."""
