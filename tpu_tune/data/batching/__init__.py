"""Tokenized examples to packed batches."""
