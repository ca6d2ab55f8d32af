"""Building and running single graphs on TensorRT, ONNX Runtime, OpenVINO or torch."""
