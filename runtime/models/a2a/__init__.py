"""A2A on a cart: sub-aperture IQ in, denoised IQ and B-mode out."""
