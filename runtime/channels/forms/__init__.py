"""The readers of channel data. Each one translates a file format into the plain form."""
