"""Reading users' data for MUX-USCT, and measuring what it holds."""
