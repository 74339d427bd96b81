"""A model on a backend: inference, and one training iteration."""
