"""The static files of the operator's web console."""
