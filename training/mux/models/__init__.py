"""The networks of MUX-USCT, and their checkpoint."""
