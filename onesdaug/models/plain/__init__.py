"""SigLIP and DINOv2, read from their safetensors files and run with NumPy alone."""
