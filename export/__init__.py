"""Export from a checkpoint to ONNX and to a TensorRT plan, with checks that their outputs agree."""
