"""A run's folder and its checkpoints. docs/runs.md gives the format."""
