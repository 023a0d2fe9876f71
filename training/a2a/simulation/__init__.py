"""Simulated data for A2A."""
