"""Calibration of FP16 and INT8 models on real frames, within an error budget. It never imports PyTorch."""
