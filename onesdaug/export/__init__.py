"""Exporting torch models as ONNX graphs, each checked against its original. It needs torch."""
