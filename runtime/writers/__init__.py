"""The formats in which results are written, and the logs that list them."""
