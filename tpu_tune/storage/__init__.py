"""Paths, buckets, the cache and folders that appear whole."""
