"""Exporting models as ONNX graphs, each checked against its original."""
