# KerasHub's Gemma 2 is a GemmaBackbone.
version: 1
extends: keras-hub/gemma
