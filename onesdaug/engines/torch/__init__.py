"""Running a bundle's ONNX graphs with PyTorch. It needs no model library."""
