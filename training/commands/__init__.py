"""The commands that simulate, train, adapt and evaluate. Each has its own module."""
