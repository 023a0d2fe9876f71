"""The commands that simulate, train and evaluate, one to a module."""
