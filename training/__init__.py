"""Models, simulators, data sets, trainers and evaluation. Needs PyTorch."""
