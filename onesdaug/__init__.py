"""Few-shot image classification with generated views (1S-DAug), on TensorRT or ONNX Runtime.

The supported interface is the `onesdaug` command. The modules of this package are internal.
"""

__version__ = "0.1.0"
