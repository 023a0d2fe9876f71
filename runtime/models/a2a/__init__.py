"""The A2A runtime, which turns sub-aperture IQ into denoised IQ and a B-mode image."""
