"""The maths of detection heads: decoding and losses, on the host."""
