"""Plumbing that knows nothing of networks: errors, files, threads, signals and ranks."""
