"""Small random KerasHub models with real tokenizers, made and saved by KerasHub."""

import functools
import io
import json

import keras
import keras_hub
import numpy as np
import sentencepiece
import tokenizers
from keras_hub.src.models.qwen3_5.qwen3_5_vision_encoder import Qwen3_5VisionEncoder

VOCAB = 400
TEXT = [
    "The quick brown fox jumps over the lazy dog.",
    "Best comedy movies in the 90s were the ones that we watched again and again!",
    "def add(a, b):\n    return a + b  # 12345",
    "It is a naïve café, isn't it? What a film: the actors were great, the plot was thin.",
] * 8
PROBES = [*TEXT[:4], " leading and  double spaces \n\n", "東京 🙂 2026", "a<start_of_turn>b"]
GEMMA_TOKENS = ("<start_of_turn>", "<end_of_turn>", "<img>", "<start_of_image>", "<end_of_image>")
SIZES = {"vocabulary_size": VOCAB, "num_layers": 2, "hidden_dim": 64, "intermediate_dim": 96}
SIZES |= {"num_query_heads": 8, "num_key_value_heads": 2}
LATER_GEMMA = {"head_dim": 16, "use_post_ffw_norm": True, "use_post_attention_norm": True}
LATER_GEMMA |= {"use_sliding_window_attention": True, "sliding_window_size": 7, "final_logit_soft_cap": 3.0}
ROPE = {"rope_max_wavelength": 300, "rope_scaling_factor": 2.0, "layer_norm_epsilon": 1e-3}
QWEN3 = ROPE | {"head_dim": 16, "layer_norm_epsilon": 1e-5}  # The only epsilon that KerasHub gets right.
BAND = {"rope_frequency_adjustment_factor": 8, "rope_low_freq_factor": 1, "rope_high_freq_factor": 4}
# Our name for each case: KerasHub's for its classes, and the backbone's settings beside SIZES.
CASES = {
    "gemma": ("Gemma", {"head_dim": 16}),
    "gemma2": ("Gemma", LATER_GEMMA | {"attention_logit_soft_cap": 2.0, "num_layers": 3}),
    "gemma3": (
        "Gemma3",
        LATER_GEMMA | {"num_layers": 7, "image_size": None, "global_rope_scaling_factor": 8.0},
    ),
    "llama2": ("Llama", {"layer_norm_epsilon": 1e-3}),
    "llama3": ("Llama3", BAND | {"rope_max_wavelength": 500, "rope_pretraining_sequence_length": 64}),
    "mistral": ("Mistral", ROPE | {"sliding_window": 7, "head_dim": 16}),
    "mixtral": ("Mixtral", ROPE | {"sliding_window": 7, "num_experts": 4}),
    "qwen2": ("Qwen", ROPE | {"tie_word_embeddings": False}),
    "qwen3": ("Qwen3", QWEN3),
    "qwen3-moe": (
        "Qwen3Moe",
        QWEN3 | {"num_experts": 8, "top_k": 3, "moe_intermediate_dim": 24},
    ),
}

LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA4 = {"image_size": None, "head_dim": 8, "global_head_dim": 16, "sliding_window_size": 7}
GEMMA4 |= {"final_logit_soft_cap": 3.0, "layer_norm_epsilon": 1e-3, "global_rope_partial_rotary_factor": 0.5}
GEMMA4 |= {"local_rope_wavelength": 300.0, "global_rope_wavelength": 50.0, "layer_types": [LOCAL, GLOBAL]}
# Like the published E2B, 31B and 26B-A4B. These have tests of their own, so they are not among CASES.
GEMMA4_CASES = {
    "gemma4-shared": GEMMA4
    | {"num_layers": 4, "layer_types": [LOCAL, GLOBAL] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True},
    "gemma4-keys-as-values": GEMMA4
    | {"num_layers": 3, "layer_types": None, "sliding_window_pattern": 3, "num_global_key_value_heads": 1},
    "gemma4-moe": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "num_experts_per_token": 2, "expert_intermediate_dim": 24}
    | {"num_global_key_value_heads": 1},
}
GEMMA4_TOKENS = (
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", '<|"|>'),
    *("<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    *("<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>", "<|video|>"),
)

QWEN3_5 = ROPE | {"head_dim": 16, "partial_rotary_factor": 0.375, "mrope_section": [1, 1, 1]}
QWEN3_5 |= {"layer_types": ["linear_attention", GLOBAL], "linear_conv_kernel_dim": 3}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 |= {"linear_key_head_dim": 10, "linear_value_head_dim": 14}
QWEN3_5_EXPERTS = {"num_experts": 4, "top_k": 2, "moe_intermediate_dim": 24}
QWEN3_5_EXPERTS |= {"shared_expert_intermediate_size": 40}
QWEN3_5_CASES = {
    "qwen3.5": ("Qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("Qwen3_5Moe", QWEN3_5 | QWEN3_5_EXPERTS),
}
QWEN3_5_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
QWEN3_5_TOKENS += ("<think>", "</think>", "<tool_call>", "</tool_call>")
_EVERY_CASE = CASES | QWEN3_5_CASES | {case: ("Gemma4", settings) for case, settings in GEMMA4_CASES.items()}


@functools.cache
def proto(gemma=True, **options):
    """A SentencePiece model with the options of Gemma's, or else of Llama 2's."""
    usual = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    usual |= {"remove_extra_whitespaces": False, "split_digits": True}
    if gemma:
        usual |= {
            "pad_id": 0,
            "eos_id": 1,
            "bos_id": 2,
            "unk_id": 3,
            "bos_piece": "<bos>",
            "eos_piece": "<eos>",
        }
        usual |= {"add_dummy_prefix": False, "user_defined_symbols": ",".join(GEMMA_TOKENS)}
    out = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_writer=out,
        vocab_size=VOCAB,
        hard_vocab_limit=False,
        minloglevel=2,
        **usual | options,
    )
    return out.getvalue()


@functools.cache
def byte_pairs(*further_tokens):
    special = [
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
    ]
    special += ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *further_tokens]
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXT, vocab_size=VOCAB, special_tokens=special, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return {"vocabulary": model["vocab"], "merges": [" ".join(pair) for pair in model["merges"]]}


def gemma4_proto():
    return proto(user_defined_symbols=",".join(GEMMA4_TOKENS))


def tokenizer(name):
    kind = getattr(keras_hub.tokenizers, f"{name}Tokenizer")
    if name == "Gemma4":
        return kind(gemma4_proto(), has_audio_tokens=True)
    if name.startswith("Qwen3_5"):
        return kind(**byte_pairs(*QWEN3_5_TOKENS))
    return (
        kind(**byte_pairs()) if name.startswith(("Qwen", "Llama3")) else kind(proto(name.startswith("Gemma")))
    )


def vision_encoder():
    sizes = {"num_heads": 2, "hidden_dim": 16, "num_layers": 2, "intermediate_dim": 24, "output_dim": 64}
    return keras_hub.models.Gemma3VisionEncoder(image_size=16, patch_size=4, pool_size=2, **sizes)


def gemma4_vision_encoder(**changes):
    sizes = {"num_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "hidden_dim": 16, "num_layers": 2}
    sizes |= {"image_size": 16, "patch_size": 4, "pool_size": 2, "position_embedding_size": 40}
    sizes |= {"intermediate_dim": 24, "output_dim": 64, "rope_max_wavelength": 30.0, "standardize": True}
    return keras_hub.models.Gemma4VisionEncoder(**sizes | {"layer_norm_epsilon": 1e-3} | changes)


def gemma4_audio_encoder(**changes):
    sizes = {"input_feat_size": 8, "sscp_conv_channels": (8, 2), "hidden_size": 16, "num_heads": 2}
    sizes |= {"num_layers": 2, "chunk_size": 4, "context_left": 5, "conv_kernel_size": 3, "logit_cap": 2.0}
    sizes |= {"residual_weight": 0.3, "output_proj_dims": 24, "output_dim": 64}
    return keras_hub.models.Gemma4AudioEncoder(**sizes | changes)


def gemma4_towers(**changes):
    """The settings that give a backbone both towers."""
    encoders = {"vision_encoder": gemma4_vision_encoder, "audio_encoder": gemma4_audio_encoder}
    return {"image_size": 16} | {field: build(**changes) for field, build in encoders.items()}


def qwen3_5_vision_encoder():
    sizes = {"depth": 2, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "patch_size": 4}
    return Qwen3_5VisionEncoder(**sizes, out_hidden_size=64, num_position_embeddings=16)


def sizes_of(name):
    """Those of SIZES that the backbone takes."""
    unknown = ("intermediate_dim",) if name == "Qwen3_5Moe" else ()
    return {field: size for field, size in SIZES.items() if field not in unknown}


def backbone(case, **changes):
    name, settings = _EVERY_CASE[case]
    model = getattr(keras_hub.models, f"{name}Backbone")(**sizes_of(name) | settings | changes)
    random = np.random.default_rng(0)
    for variable in model.weights:
        mean = variable.numpy().astype("f") if variable.ndim < 2 else 0
        if variable.name.endswith(("put_min", "put_max")):  # Gemma 4's towers get bounds that do clip.
            mean = 0.6 * np.sign(mean)
        variable.assign(mean + 0.1 * random.normal(size=variable.shape))
    return model


def causal_lm(case, **changes):
    name = _EVERY_CASE[case][0]
    preprocessor = getattr(keras_hub.models, f"{name}CausalLMPreprocessor")(tokenizer(name))
    return getattr(keras_hub.models, f"{name}CausalLM")(
        backbone=backbone(case, **changes), preprocessor=preprocessor
    )


def save(folder, case, max_shard_size=10, **changes):
    """The preprocessors of Gemma 3 and 4 need TensorFlow, so the parts are saved one by one."""
    model = backbone(case, **changes)
    model.save_to_preset(str(folder), max_shard_size=max_shard_size)
    tokenizer(_EVERY_CASE[case][0]).save_to_preset(str(folder))
    return model


def text_inputs(model, ids):
    """For a backbone, with no images and no sound."""
    inputs, rows = {"token_ids": ids, "padding_mask": np.ones_like(ids)}, len(ids)
    if "image_grid_thw" in model.input:  # Qwen3.5 fills in the rest itself, as tensors.
        return keras.tree.map_structure(keras.ops.convert_to_tensor, inputs)
    unused = {
        "position_ids": np.broadcast_to(np.arange(ids.shape[1]), ids.shape),
        "images": np.zeros((rows, 0, 16, 16, 3), "f"),
        "pixel_values": np.zeros((rows, 0, 4, 48), "f"),
        "pixel_position_ids": np.zeros((rows, 0, 4, 2), "i"),
        "vision_mask": np.zeros_like(ids),
        "vision_indices": np.zeros((rows, 0), "i"),
        "audio_mel": np.zeros((rows, 1, 4, 8), "f"),
        "audio_mel_mask": np.zeros((rows, 1, 4), "i"),
        "audio_mask": np.zeros_like(ids),
        "audio_indices": np.zeros((rows, 0), "i"),
    }
    return inputs | {name: value for name, value in unused.items() if name in model.input}


def gemma4_media_inputs(model, ids):
    """For a backbone with both towers: tokens 1 to 4 stand for an image, and 6 to 11 for a sound."""
    random, rows, places = np.random.default_rng(0), len(ids), np.arange(ids.shape[1])
    patches = [(x, y) for y in range(4) for x in range(4)]
    return text_inputs(model, ids) | {
        "pixel_values": random.uniform(size=(rows, 1, 16, 48)).astype("f"),
        "pixel_position_ids": np.array([[patches]] * rows),
        "vision_mask": np.array([(places >= 1) & (places < 5)] * rows, "i"),
        "vision_indices": np.array([places[1:5]] * rows),
        "audio_mel": random.normal(size=(rows, 1, 24, 8)).astype("f"),
        "audio_mel_mask": np.ones((rows, 1, 24), "i"),
        "audio_mask": np.array([(places >= 6) & (places < 12)] * rows, "i"),
        "audio_indices": np.array([places[6:12]] * rows),
    }


def logits(model, ids):
    """Of a backbone, on text alone."""
    inputs = text_inputs(model, ids)
    return keras.ops.convert_to_numpy(model.token_embedding(model(inputs), reverse=True))
