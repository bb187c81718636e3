"""Stored weights: model sources, the run folder, loading into shards, and exporters."""
