"""Building a TensorRT plan, from a graph that is held to TensorRT 10.3's rules."""
