"""The page that the service shows its operator."""
