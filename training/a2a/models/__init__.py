"""The networks of A2A, and their checkpoint."""
