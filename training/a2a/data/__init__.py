"""Reading users' IQ frames, and estimating their signal and noise."""
