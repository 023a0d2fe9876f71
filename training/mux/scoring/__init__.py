"""The scores of MUX-USCT, which `eval` reports."""
