"""The stages of a run: frame sources, the inference pipeline and the output folder."""
