"""Writing SigLIP and DINOv2 as ONNX straight from their weights, with no torch and no tracing."""
