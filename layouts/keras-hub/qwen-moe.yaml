# For KerasHub's QwenMoeBackbone and Qwen3MoeBackbone. A shared expert follows the dense rules.
version: 1
extends: keras-hub/mixtral
