"""Models, simulators, data sets, trainers and evaluation. This package needs PyTorch."""
