"""MUX-USCT on a cart: waveforms in, probe health, and maps out."""
