"""A network as a static list of primitives: its tensors, gradients, fusion and memory."""
