"""The criteria by which two engines of the same model are compared."""
