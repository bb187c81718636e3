"""Turns a dense model into a mixture of experts with the same logits.

Every expert starts as a copy of the feed-forward. A token's expert weights add up to 1, so whichever
experts the new, random router picks, the sum is what it was. Training then tells the copies apart.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tpu_tune.errors import UserError
from tpu_tune.model.spec import ROUTER, Spec, Weight, weights
from tpu_tune.moe.experts import Experts
from tpu_tune.weights.exporters import Read

_CARRIED = (
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "torch_dtype",
    "dtype",
)


def grown_config(dense: dict[str, Any], spec: Spec, experts: Experts) -> dict[str, Any]:
    """Mixtral's, which most tools load, or GraniteMoe's for what Mixtral cannot express."""
    if spec.experts:
        raise UserError("This model has experts already. Give a dense model.")
    if spec.ffw_bias:
        raise UserError(
            "This model's feed-forward has biases, which no family of experts can hold. Choose another."
        )
    config = {name: dense[name] for name in _CARRIED if name in dense} | {
        "vocab_size": spec.vocab,
        "hidden_size": spec.hidden,
        "intermediate_size": spec.ffw,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "max_position_embeddings": spec.max_positions,
        "rms_norm_eps": spec.norm_epsilon,
        "rope_theta": spec.rope_theta,
        "hidden_act": spec.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "tie_word_embeddings": spec.tied_head,
        "num_local_experts": experts.count,
        "num_experts_per_tok": experts.top_k,
        "router_aux_loss_coef": 0.001,
    }
    if not spec.attention_bias and spec.embedding_scale == 1:
        return config | {
            "model_type": "mixtral",
            "architectures": ["MixtralForCausalLM"],
            "sliding_window": spec.window,
        }
    return config | {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "attention_bias": spec.attention_bias,
        "embedding_multiplier": spec.embedding_scale,
        "attention_multiplier": spec.head_dim**-0.5,
    }


def grown_weights(spec: Spec, read: Read, seed: int) -> Read:
    """Reads the grown model's weights, given the dense model's."""
    dense = weights(spec)

    def read_grown(weight: Weight) -> Iterable[np.ndarray]:
        if weight.path == ROUTER:
            return np.random.default_rng(seed).normal(0, 0.02, (spec.layers, *weight.shape))
        blocks = read(dense[weight.path.replace("/experts/", "/")])
        if weight.name == "scale":
            return (np.asarray(block, np.float32) + spec.norm_offset for block in blocks)
        return (np.broadcast_to(block, weight.shape) for block in blocks)

    return read_grown
