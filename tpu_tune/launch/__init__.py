"""Starts a run on the workers of a Cloud TPU, or on local processes. Nothing here imports JAX."""
