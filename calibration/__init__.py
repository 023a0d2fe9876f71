"""FP16 and INT8 from real frames, under an error budget. It never imports PyTorch."""
