"""Readers of arrays, frames and regions in users' files."""
