"""The generation engine: a cache of slots, packed prefill, continuous batching, sampling and scores."""
