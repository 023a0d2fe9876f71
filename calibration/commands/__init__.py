"""The `calibrate` and `doctor` commands, one per module."""
