"""A dropless mixture of experts: routing, dispatch, exchange and placement, and its Keras and Flax forms."""
