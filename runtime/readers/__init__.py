"""Reading arrays, frames and regions from the files that users hold."""
