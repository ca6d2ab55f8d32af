"""Graphs that torch traces: the generator, and every encoder but SigLIP, DINOv2 and ONNX files."""
