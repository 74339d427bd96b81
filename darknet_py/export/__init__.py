"""Writing a network as ONNX. It needs the `onnx` extra."""
