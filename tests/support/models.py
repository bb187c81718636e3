"""Writes small random models in Hugging Face's format, without torch."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

VOCAB = 301  # Odd, so that no mesh axis divides it.
SPECIAL = ["<s>", "</s>", "<turn>", "<end>"]
START, END, TURN, TURN_END = range(4)

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "attention_bias": True,
    "mlp_bias": True,
    "bos_token_id": START,
    "eos_token_id": END,
}
GEMMA = LLAMA | {
    "model_type": "gemma",
    "architectures": ["GemmaForCausalLM"],
    "hidden_act": "gelu",
    "hidden_size": 72,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "mlp_bias": False,
}
MISTRAL = LLAMA | {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "num_key_value_heads": 1,
    "sliding_window": 6,
    "attention_bias": False,
    "mlp_bias": False,
}
MIXTRAL = MISTRAL | {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "intermediate_size": 16,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.02,
}
# Its layers are dense, sparse, sparse and dense.
QWEN3_MOE = {name: value for name, value in LLAMA.items() if "bias" not in name} | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 4,
    "mlp_only_layers": [0, 3],
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}

# As in SmolLM2, the end of a turn is the end token, which is also the pad token.
CHATML_STYLE = (
    "{% for m in messages %}{{ '<turn>' + m['role'] + '\\n' + m['content'] + '</s>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
)
# As in Gemma, the template writes the start token, trims, and ends a turn with a token of its own.
GEMMA_STYLE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m['role'] == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "{{ '<turn>' + m['role'].replace('assistant', 'model') + '\\n' + m['content'] | trim + '<end>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<turn>model\\n' }}{% endif %}"
)


def random_tensors(config, seed=0):
    random = np.random.default_rng(seed)
    hidden, ffw, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    linears = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (ffw, hidden),
        "mlp.up_proj": (ffw, hidden),
        "mlp.down_proj": (hidden, ffw),
    }
    if experts := config.get("num_local_experts"):
        dense = {"w1": "gate", "w3": "up", "w2": "down"}
        shapes = {name: linears.pop(f"mlp.{own}_proj") for name, own in dense.items()}
        linears |= {
            f"block_sparse_moe.experts.{e}.{name}": shape
            for e in range(experts)
            for name, shape in shapes.items()
        }
        linears["block_sparse_moe.gate"] = (experts, hidden)
    norm_mean = 0.0 if config["model_type"] == "gemma" else 1.0
    tensors = {
        "model.embed_tokens.weight": random.normal(0, 0.1, (vocab, hidden)),
        "model.norm.weight": random.normal(norm_mean, 0.2, hidden),
    }
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = random.normal(0, 0.2, (vocab, hidden))
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{prefix}.{norm}.weight"] = random.normal(norm_mean, 0.2, hidden)
        is_qwen3_moe = config["model_type"] == "qwen3_moe"
        for norm in ("q_norm", "k_norm") if is_qwen3_moe else ():
            tensors[f"{prefix}.self_attn.{norm}.weight"] = random.normal(1, 0.2, config["head_dim"])
        is_sparse = is_qwen3_moe and layer not in config["mlp_only_layers"]
        for name, shape in (_with_qwens_experts(config, linears) if is_sparse else linears).items():
            tensors[f"{prefix}.{name}.weight"] = random.normal(0, shape[1] ** -0.5, shape)
            is_qwens = config["model_type"] == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj"))
            if config.get("attention_bias" if "attn" in name else "mlp_bias", is_qwens):
                tensors[f"{prefix}.{name}.bias"] = random.normal(0, 0.1, shape[0])
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def _with_qwens_experts(config, linears):
    inward = (config["moe_intermediate_size"], config["hidden_size"])
    shapes = {"gate_proj": inward, "up_proj": inward, "down_proj": inward[::-1]}
    experts = {
        f"mlp.experts.{e}.{name}": s for e in range(config["num_experts"]) for name, s in shapes.items()
    }
    attention = {name: shape for name, shape in linears.items() if "attn" in name}
    return attention | experts | {"mlp.gate": (config["num_experts"], config["hidden_size"])}


def write_model(folder, config, template=CHATML_STYLE, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = tensors or random_tensors(config)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return write_tokenizer(folder, template)


def write_tokenizer(folder, template):
    """Byte-level, adding a start token. Its one merge, of two newlines, can straddle an answer's start."""
    pieces = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    pieces += [f"unused{n}" for n in range(VOCAB - len(pieces))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("Ċ", "Ċ")])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    config |= {"pad_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_examples(count, seed=0):
    """Rows of uneven length with uneven answers. They count upwards, so a model can learn them."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        length, first = int(random.integers(4, 30)), int(random.integers(4, 40))
        ids, prompt = list(range(first, first + length)), int(random.integers(1, length - 1))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
