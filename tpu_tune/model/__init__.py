"""The one decoder: its spec, its mathematics, and decoding."""
