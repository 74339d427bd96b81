"""Boxes, decoding, non-maximum suppression and the detection losses, all on host arrays."""
