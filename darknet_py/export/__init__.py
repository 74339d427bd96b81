"""Writing a network as ONNX or for ncnn, and running an ONNX file. It needs the `onnx` extra."""
