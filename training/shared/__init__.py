"""Training code that both models share."""
