"""The commands that run on a cart, one per module."""
