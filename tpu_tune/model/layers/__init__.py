"""The parts of a decoder layer. Each kind of mixer and of MLP is one file: see `sublayer.py`."""
