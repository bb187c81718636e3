# For KerasHub's MistralBackbone, whose variables are named as Llama's are.
version: 1
extends: keras-hub/llama
