"""Building a TensorRT plan from a graph that has been checked against TensorRT 10.3's rules."""
