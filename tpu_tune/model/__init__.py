"""The decoder: its config, its table of weights, its layers and its forward pass."""
