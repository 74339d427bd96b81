"""A cfg on a backend: inference, and one training iteration."""
