"""Reads the parts of a Gemma 4 that transformers and KerasHub state in the same way."""

from dataclasses import replace

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.gemma4.architecture import Gemma4


def with_shared_keys(config: ConfigReader, model: Gemma4) -> Gemma4:
    model = replace(
        model,
        shared_kv_layers=config.count_or_zero("num_kv_shared_layers"),
        doubles_shared_mlp=config.switch("use_double_wide_mlp", False),
    )
    if model.first_shared < 1 or set(model.is_local[: model.first_shared]) != set(model.is_local):
        config.refuse("num_kv_shared_layers", "each of those layers needs an earlier one of its type")
    return model


def with_experts(config: ConfigReader, model: Gemma4, top_k_field: str, width_field: str) -> Gemma4:
    config.allow(f"num_experts|{top_k_field}|{width_field}")
    if not config.switch("enable_moe_block", False):
        return model
    if model.doubles_shared_mlp and model.shared_kv_layers:
        config.refuse("use_double_wide_mlp", "tpu-tune needs one width for the MLPs beside experts")
    count, top_k = config.count("num_experts"), config.count(top_k_field)
    if top_k > count:
        config.refuse(top_k_field, f"it must be from 1 to the {count} experts")
    return replace(model, experts=count, top_k=top_k, expert_width=config.count(width_field))


def with_per_layer_input(config: ConfigReader, model: Gemma4) -> Gemma4:
    width = config.count_or_zero("hidden_size_per_layer_input")
    vocab = config.count_or_zero("vocab_size_per_layer_input") or model.vocab
    if not width:
        return model
    if vocab < model.vocab:
        config.refuse("vocab_size_per_layer_input", f"it must cover the vocabulary of {model.vocab}")
    return replace(model, per_layer_width=width, per_layer_vocab=vocab)
