"""MUX-USCT: its networks, phantoms, wave solver, trainer and evaluation."""
