"""Write a policy for a machine without Python: as an ONNX model, or as a C header."""
