"""Test-time updates: what a trainer sends, how it is checked, and where it is kept."""
