"""Building one graph and running one graph, on TensorRT or ONNX Runtime."""
