"""What the training of both models uses."""
