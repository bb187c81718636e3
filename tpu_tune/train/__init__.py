"""The one train step, the one loop, and its callbacks."""
