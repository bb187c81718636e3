"""`data clean`: the stages that remove or redact rows. Nothing here imports JAX."""
