"""Fitting the weights of A2A."""
