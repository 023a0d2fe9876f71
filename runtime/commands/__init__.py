"""The commands that a cart runs, one to a module."""
