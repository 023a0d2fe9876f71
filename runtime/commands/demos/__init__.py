"""The demos, which run the bundled models on the bundled scans, to draw pictures or as live services."""
