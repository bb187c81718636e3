"""The model as a `keras.Model`, with the interface of KerasHub's `CausalLM`."""
