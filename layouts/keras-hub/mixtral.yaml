# For KerasHub's MixtralBackbone. Routers are small and stay whole.
version: 1
extends: keras-hub/llama
rules:
  '.*/experts/expert_feedforward_(gate|intermediate)_dense': [expert, fsdp, model]  # experts, hidden, ffw
  '.*/experts/expert_feedforward_output_dense': [expert, model, fsdp]               # experts, ffw, hidden
