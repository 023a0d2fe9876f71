"""What must agree between two engines of each model."""
