"""The `export` and `verify` commands, one per module."""
