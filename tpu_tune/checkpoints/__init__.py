"""Stored weights: where they come from, the run folder, and the formats that they go to."""
