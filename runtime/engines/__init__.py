"""The engine base class, its input frames and its outcomes."""
