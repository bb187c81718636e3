# For KerasHub's QwenBackbone and Qwen3Backbone. Biases and norms are small and stay whole.
version: 1
extends: keras-hub/llama
