"""The commands that calibrate, one to a module."""
