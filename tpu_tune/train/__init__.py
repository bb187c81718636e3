"""The train step, its loop, and the run folder."""
