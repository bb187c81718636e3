"""The decoder in plain NumPy, on Hugging Face's tensors, one sequence and one head at a time.

tests/peers checks this reference, and the package, against transformers.
"""

import json

import numpy as np
import safetensors.numpy


def read_model(folder):
    tensors = {}
    for file in folder.glob("model*.safetensors"):
        tensors |= safetensors.numpy.load_file(file)
    return json.loads((folder / "config.json").read_text()), tensors


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def logits(config, tensors, ids, routed=None):
    """The list `routed` gets each router's probabilities, as (tokens, experts)."""
    w = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    is_gemma, size, count = config["model_type"] == "gemma", config["head_dim"], len(ids)
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    distance = np.subtract.outer(np.arange(count), np.arange(count))
    visible = (distance >= 0) & (distance < config.get("sliding_window", count))
    turns = np.exp(
        1j * np.outer(np.arange(count), config["rope_theta"] ** (-2 * np.arange(size // 2) / size))
    )

    def norm(x, name):
        return (
            x
            / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"])
            * (w[f"{name}.weight"] + is_gemma)
        )

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def feed_forward(x, gate, up, down):
        g = linear(x, gate)
        twice = 1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3)) if is_gemma else 2 / (1 + np.exp(-g))
        return linear(g * twice / 2 * linear(x, up), down)

    def turned(x):
        return (x[:, : size // 2] + 1j * x[:, size // 2 :]) * turns

    x = w["model.embed_tokens.weight"][ids] * (config["hidden_size"] ** 0.5 if is_gemma else 1)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (linear(h, f"{at}.self_attn.{n}_proj").reshape(count, -1, size) for n in "qkv")
        if f"{at}.self_attn.q_norm.weight" in w:
            q, k = norm(q, f"{at}.self_attn.q_norm"), norm(k, f"{at}.self_attn.k_norm")
        heads = []
        for head in range(config["num_attention_heads"]):
            scores = (turned(q[:, head]) @ turned(k[:, head // group]).conj().T).real / size**0.5
            heads.append(np.exp(log_softmax(np.where(visible, scores, -np.inf))) @ v[:, head // group])
        x = x + linear(np.concatenate(heads, -1), f"{at}.self_attn.o_proj")
        h = norm(x, f"{at}.post_attention_layernorm")
        if f"{at}.mlp.up_proj.weight" in w:
            x = x + feed_forward(h, *(f"{at}.mlp.{name}_proj" for name in ("gate", "up", "down")))
            continue
        moe, leaves = f"{at}.block_sparse_moe", ("w1", "w3", "w2")
        if config["model_type"] == "qwen3_moe":
            moe, leaves = f"{at}.mlp", ("gate_proj", "up_proj", "down_proj")
        chances = np.exp(log_softmax(linear(h, f"{moe}.gate")))
        if routed is not None:
            routed.append(chances.copy())
        chances *= chances >= np.sort(chances)[:, [-config["num_experts_per_tok"]]]
        for expert, share in enumerate(chances.T / chances.sum(-1)):
            names = (f"{moe}.experts.{expert}.{leaf}" for leaf in leaves)
            x = x + share[:, None] * feed_forward(h, *names)
    return norm(x, "model.norm") @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T


def mean_loss(config, tensors, rows):
    """The loss per target token of rows of input_ids and labels, and the count of those tokens."""
    losses = []
    for row in rows:
        chances = log_softmax(logits(config, tensors, row["input_ids"]))
        losses += [-chances[at, label] for at, label in enumerate(row["labels"][1:]) if label != -100]
    return float(np.mean(losses)), len(losses)


def greedy(config, tensors, ids, count):
    """Decoding with no cache."""
    new = []
    for _ in range(count):
        new.append(int(logits(config, tensors, [*ids, *new])[-1].argmax()))
    return new
