"""Reading users' data for A2A, and measuring what it holds."""
