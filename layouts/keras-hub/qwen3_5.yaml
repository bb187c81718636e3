# For KerasHub's Qwen3_5Backbone and Qwen3_5MoeBackbone. A shared expert follows the dense rules.
# The convolutions, the routers and the projections with one output for each head are small and stay whole.
version: 1
extends: keras-hub/mixtral
rules:
  '.*/linear_attn/in_proj_(qkv|z)/kernel': [fsdp, model]  # hidden, channels
  '.*/linear_attn/out_proj/kernel': [model, fsdp]         # channels, hidden
