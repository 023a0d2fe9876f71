"""The back ends that execute a model: ONNX Runtime and TensorRT."""
