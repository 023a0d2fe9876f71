"""The commands that export, one to a module."""
