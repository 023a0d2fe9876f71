"""A run: frames from their source, through the engine, to the output folder."""
