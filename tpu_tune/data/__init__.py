"""Files to examples to tokens to packed batches. Nothing here imports JAX."""
