"""Text generation: the KV cache, sampling, and prompts to completions."""
