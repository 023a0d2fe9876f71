"""MUX-USCT's networks, phantoms, wave solvers, trainer and evaluation."""
