"""Small configs of the newer families, with settings that are not the defaults, and random weights for them.

tests/peers/ has transformers build the same configs.
"""

import numpy as np
import safetensors.numpy

from tests.support import models
from tpu_tune.families import recognize
from tpu_tune.model.weight import Role

VOCAB = 401
_HEADS = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 4}
_HEADS |= {"num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
_HEADS |= {"max_position_embeddings": 512, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
_WIDE = _HEADS | {"head_dim": 16}
_WINDOW = {"sliding_window": 7}

YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 32.0, "original_max_position_embeddings": 16}
YARN |= {"beta_fast": 2.0, "beta_slow": 0.25}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 80.0, "partial_rotary_factor": 0.75}
_LONG_ROPE |= {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 6.0]}

_MINISTRAL = _WIDE | {"model_type": "ministral3"}
_MINISTRAL["rope_parameters"] = YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}

_GRANITE = _HEADS | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 4, "mamba_n_heads": 4}
_GRANITE |= {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5}
_GRANITE |= {"attention_multiplier": 0.1, "shared_intermediate_size": 56}

_GPT_OSS = _WIDE | _WINDOW | {"model_type": "gpt_oss", "hidden_size": 64, "intermediate_size": 32}
_GPT_OSS |= {"num_local_experts": 8, "num_experts_per_tok": 3, "swiglu_limit": 1.0}
_GPT_OSS |= {"rope_parameters": YARN | {"truncate": False}}

_DEEPSEEK = _HEADS | {"model_type": "deepseek_v3", "num_key_value_heads": 6, "first_k_dense_replace": 1}
_DEEPSEEK |= {"kv_lora_rank": 32, "q_lora_rank": 24, "v_head_dim": 12}
_DEEPSEEK |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
_DEEPSEEK |= {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
_DEEPSEEK |= {"moe_intermediate_size": 24, "n_shared_experts": 2, "routed_scaling_factor": 1.5}

_GEMMA = _WIDE | _WINDOW | {"model_type": "gemma4_text", "num_hidden_layers": 6, "global_head_dim": 32}
_GEMMA |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
_GEMMA |= {"final_logit_softcapping": 3.0}
_SMALL_GEMMA = _GEMMA | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB}
_SMALL_GEMMA |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
_LARGE_GEMMA = _GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}

_HYBRID = _GRANITE | {"layer_types": ["mamba", "mamba", "attention", "mamba"], "num_local_experts": 0}
_HYBRID |= {"mamba_n_heads": 12, "mamba_n_groups": 3, "mamba_d_state": 10, "mamba_chunk_size": 16}

_QWEN = _WIDE | {"model_type": "qwen3_5_text", "linear_num_key_heads": 3, "linear_num_value_heads": 6}
_QWEN |= {"linear_key_head_dim": 10, "linear_value_head_dim": 14, "linear_conv_kernel_dim": 3}
_QWEN["rope_parameters"] = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.375}
_QWEN["rope_parameters"] |= {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
_QWEN_MOE = _QWEN | {"model_type": "qwen3_5_moe_text", "num_experts": 8, "num_experts_per_tok": 3}
_QWEN_MOE |= {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40, "attention_bias": True}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
_QWEN_VISION |= {"out_hidden_size": 48, "num_position_embeddings": 16}

_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"intermediate_size": 24, "head_dim": 8, "patch_size": 4}
_GEMMA_VISION = _VISION | {
    "num_key_value_heads": 2,
    "position_embedding_size": 8,
    "use_clipped_linears": True,
}

CONFIGS = {
    "qwen3-yarn": _WIDE | {"model_type": "qwen3", "rope_parameters": YARN},
    "phi3": _HEADS | _WINDOW | {"model_type": "phi3", "num_key_value_heads": 6},
    "phi4-longrope": _HEADS
    | {"model_type": "phi3", "rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 16},
    "smollm3": _HEADS
    | _WINDOW
    | {"model_type": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True},
    "olmo3": _HEADS
    | _WINDOW
    | {"model_type": "olmo3", "attention_bias": True, "rope_scaling": YARN | {"attention_factor": 1.2}},
    "ministral3": _MINISTRAL | _WINDOW,
    "ministral3-vision": {
        "model_type": "mistral3",
        "text_config": _MINISTRAL,
        "vision_config": _VISION | {"model_type": "pixtral", "image_size": 16},
    },
    "granite4": _GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "granite4-moe": _GRANITE | {"num_local_experts": 4},
    "granite4-mamba": _HYBRID | {"mamba_proj_bias": True, "time_step_limit": [0.5, 1.4]},
    "granite4-mamba-moe": _HYBRID | {"num_local_experts": 4, "mamba_n_groups": 1, "mamba_conv_bias": False},
    "qwen3.5": _QWEN,
    "qwen3.5-moe": _QWEN_MOE,
    "qwen3.5-vision": {
        "model_type": "qwen3_5",
        "text_config": _QWEN | {"tie_word_embeddings": True},
        "vision_config": _QWEN_VISION,
        "tie_word_embeddings": True,
    },
    "qwen3.5-vision-moe": {
        "model_type": "qwen3_5_moe",
        "text_config": _QWEN_MOE,
        "vision_config": _QWEN_VISION,
    },
    "gpt-oss-moe": _GPT_OSS,
    "deepseek-moe": _DEEPSEEK | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    "deepseek-lite-moe": _DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
    "gemma4": _SMALL_GEMMA | {"attention_bias": True},
    "gemma4-moe": _LARGE_GEMMA | _GEMMA_EXPERTS | {"hidden_size_per_layer_input": 0},
    "gemma4-towers": {
        "model_type": "gemma4",
        "text_config": _SMALL_GEMMA,
        "vision_config": _GEMMA_VISION,
        "audio_config": _TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [8, 4]},
    },
    "gemma4-unified": {
        "model_type": "gemma4_unified",
        "text_config": _LARGE_GEMMA | {"model_type": "gemma4_unified_text"},
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8},
        "audio_config": {"audio_embed_dim": 8},
    },
}
IN_KERAS_HUB = {"phi3", "gemma4-moe", "gemma4-towers", "qwen3.5", "qwen3.5-vision"}


def mesh_of_8(name):
    if name.endswith("moe"):
        return "expert=2,fsdp=2,model=2"
    return "fsdp=4,model=2" if name.startswith(("qwen3.5", "granite4-mamba")) else "fsdp=2,seq=2,model=2"


def random_tensors(config):
    """Named by our own table, which tests/peers/ checks."""
    family, model_config, _ = recognize(config, "model")
    random, tensors = np.random.default_rng(0), {}
    for stored in family.storage(model_config):
        weight = stored.parts[0]
        is_factor = weight.role is Role.SCALE or weight.name.startswith("layer_scalar")
        spread = weight.fan_in**-0.5 if weight.inputs else 0.2
        for name in (name for layer in stored.layers for name in stored.names(layer)):
            tensors[name] = random.normal(is_factor, spread, stored.shape).astype("f")
    return tensors


def write_model(folder, config, tensors=None):
    models.write_config(folder, config)
    safetensors.numpy.save_file(tensors or random_tensors(config), folder / "model.safetensors")
    return folder
