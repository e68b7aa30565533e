"""Exports to ONNX: `trace` records the ops, `dynamic_shapes` finds what varies, and `translations` writes nodes."""
