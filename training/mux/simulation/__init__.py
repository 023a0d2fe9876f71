"""Simulated data for MUX-USCT."""
