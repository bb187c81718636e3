"""Small random KerasHub models with real tokenizers, made and saved by KerasHub."""

import functools
import io
import json

import keras
import keras_hub
import numpy as np
import sentencepiece
import tokenizers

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
def byte_pairs():
    special = [
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
    ]
    special += ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXT, vocab_size=VOCAB, special_tokens=special, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return {"vocabulary": model["vocab"], "merges": [" ".join(pair) for pair in model["merges"]]}


def tokenizer(name):
    kind = getattr(keras_hub.tokenizers, f"{name}Tokenizer")
    return (
        kind(**byte_pairs()) if name.startswith(("Qwen", "Llama3")) else kind(proto(name.startswith("Gemma")))
    )


def vision_encoder():
    sizes = {"num_heads": 2, "hidden_dim": 16, "num_layers": 2, "intermediate_dim": 24, "output_dim": 64}
    return keras_hub.models.Gemma3VisionEncoder(image_size=16, patch_size=4, pool_size=2, **sizes)


def backbone(case, **changes):
    name, settings = CASES[case]
    model = getattr(keras_hub.models, f"{name}Backbone")(**SIZES | settings | changes)
    random = np.random.default_rng(0)
    for variable in model.weights:
        mean = variable.numpy().astype("f") if variable.ndim == 1 else 0
        variable.assign(mean + 0.1 * random.normal(size=variable.shape))
    return model


def causal_lm(case, **changes):
    name = CASES[case][0]
    preprocessor = getattr(keras_hub.models, f"{name}CausalLMPreprocessor")(tokenizer(name))
    return getattr(keras_hub.models, f"{name}CausalLM")(
        backbone=backbone(case, **changes), preprocessor=preprocessor
    )


def save(folder, case, max_shard_size=10, **changes):
    """Gemma 3's preprocessor needs TensorFlow, so the parts are saved one by one."""
    model = backbone(case, **changes)
    model.save_to_preset(str(folder), max_shard_size=max_shard_size)
    tokenizer(CASES[case][0]).save_to_preset(str(folder))
    return model


def logits(model, ids):
    """Of a backbone, on text alone."""
    inputs = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    if getattr(model, "vision_encoder", None):
        inputs |= {"images": np.zeros((len(ids), 0, 16, 16, 3), "f"), "vision_mask": np.zeros_like(ids)}
        inputs |= {"vision_indices": np.zeros((len(ids), 0), "i")}
    return keras.ops.convert_to_numpy(model.token_embedding(model(inputs), reverse=True))
