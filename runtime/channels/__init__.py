"""Channel data: its description, its readers, the health of its channels, and the beamformer."""
