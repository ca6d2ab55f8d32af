"""Building the encode graph from an ONNX file that another program wrote."""
