"""Fitting the weights of MUX-USCT."""
