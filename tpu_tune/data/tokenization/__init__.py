"""Rows to cached tokens and labels."""
