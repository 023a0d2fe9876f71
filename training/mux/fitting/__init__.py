"""Training of MUX-USCT."""
