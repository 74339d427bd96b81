"""Reading and writing users' files, and nothing else."""
