"""Layers: each reads its options, declares its parameters in .weights order, and emits primitives."""
