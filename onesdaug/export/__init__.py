"""From models to graphs to ONNX, each checked against its original. It needs torch."""
