"""Writing a classifier as one standard ONNX file. It needs no torch."""
