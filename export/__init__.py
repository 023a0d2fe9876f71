"""Checkpoint to ONNX to TensorRT plan, and the check that they agree."""
