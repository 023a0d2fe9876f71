"""The scores of A2A, which `eval` reports."""
