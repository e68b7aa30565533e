"""Writes a network as an ONNX graph: `recording` its ops, `generalizing` over sizes, then translating each op."""
