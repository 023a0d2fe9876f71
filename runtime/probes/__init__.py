"""Each probe's own state: its weights and their updates, its recent frames, its cine and its open clips."""
