import dataclasses

import pytest

from tests.support.models import GEMMA, LLAMA
from tests.support.newer import CONFIGS, YARN
from tpu_tune import UserError
from tpu_tune.families import MODEL_TYPES, describe, recognize, with_layers
from tpu_tune.families.common.hf_rope import with_older_spelling
from tpu_tune.model.layers.rope import Rope, RopeScaling


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "bert"}, "'bert'.*gemma, gemma2, .*qwen3"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "rope_scaling.rope_type = .dynamic"),
        ({"rope_parameters": {"rope_theta": 1e4, "mscale": 2}}, "rope_parameters.mscale = 2"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma2", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        (
            {"model_type": "gemma3_text", "use_bidirectional_attention": True, "mlp_bias": False},
            "use_bidirectional",
        ),
        ({"sliding_window": 8}, "sliding_window = 8"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "causal language models"),
        ({"num_key_value_heads": 3}, "must divide the 8"),
        ({"hidden_size": "48"}, "hidden_size = '48': it must be a whole number"),
        (GEMMA | {"hidden_activation": "gelu"}, "disagrees"),
    ],
)
def test_a_field_that_would_be_ignored_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        recognize(LLAMA | fields, "model")


SHORT = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 3}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("phi3", {"rope_scaling": SHORT}, "a number for each of 4 pairs"),
        ("phi3", {"rope_scaling": SHORT | {"long_factor": [0, 1, 1, 1]}}, "long_factor.*numbers above 0"),
        ("phi3", {"partial_rotary_factor": 0.4}, "leaves 3 of a head's 8"),
        ("phi3", {"full_attn_mod": 2}, "implements only 1"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "0 or 1 for each of 4"),
        ("olmo3", {"rope_scaling": YARN | {"truncate": False}}, "ignores YaRN's truncate"),
        ("olmo3", {"rope_parameters": YARN}, "put those fields under full_attention"),
        ("qwen3-yarn", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("ministral3-vision", {"text_config": {"model_type": "qwen2"}}, "text_config.model_type"),
        ("granite4-mamba", {"layer_types": ["mamba", "conv"] * 2}, "attention or mamba for each of 4"),
        ("granite4-mamba", {"mamba_n_groups": 5}, "must divide the 12 heads"),
        ("granite4-mamba", {"time_step_limit": [2, 1]}, "the lowest and the highest"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "must divide the 6 value heads"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("deepseek-moe", {"n_group": 3}, "must divide the 16 experts"),
        ("deepseek-moe", {"num_experts_per_tok": 9}, "only 8 experts"),
        ("deepseek-moe", {"scoring_func": "softmax"}, 'only "sigmoid"'),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 4}, "needs an earlier one"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "must cover the vocabulary"),
        ("gemma4", {"per_layer_config": {"2": {"head_dim": 32}}}, "must have the same heads"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 32}}}, "per_layer_config.0"),
    ],
)
def test_the_newer_families_refuse_what_they_would_get_wrong(name, fields, message):
    with pytest.raises(UserError, match=message):
        recognize(CONFIGS[name] | fields, "model")


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"model_type": "olmo2"}, "olmo3"),
        ({"model_type": "llava", "text_config": {"model_type": "qwen2_vl"}}, "qwen2"),
        ({"model_type": "kimi_k2", "kv_lora_rank": 512}, "deepseek_v3"),
        ({"model_type": "glm4_moe", "n_routed_experts": 160}, "qwen3_moe"),
        ({"model_type": "falcon"}, "llama"),
        ({}, "llama"),
    ],
)
def test_an_unknown_family_names_the_nearest(config, nearest):
    with pytest.raises(UserError, match=rf"The nearest that works is {nearest}\."):
        recognize(config, "model")


def test_gpt_oss_takes_its_published_balance_weight_only_where_transformers_does():
    config = CONFIGS["gpt-oss-moe"] | {"router_aux_loss_coef": 0.9}
    assert recognize(config, "model")[1].experts.balance_weight == 0.001
    assert recognize(config | {"output_router_logits": True}, "model")[1].experts.balance_weight == 0.9


@pytest.mark.parametrize("name", CONFIGS)
def test_the_older_spelling_in_an_export_changes_nothing(name):
    assert recognize(with_older_spelling(CONFIGS[name]), "model") == recognize(CONFIGS[name], "model")


def test_fields_that_are_off_or_only_describe_are_accepted():
    extra = {
        "attention_dropout": 0.0,
        "rope_scaling": None,
        "transformers_version": "4.42",
        "use_cache": True,
    }
    assert recognize(LLAMA | extra, "model")[1].layers[0].mixer.rope == Rope(500)


def test_both_spellings_of_rope_agree():
    scaling = {"rope_type": "linear", "factor": 2.0}
    newer = {k: v for k, v in LLAMA.items() if k != "rope_theta"} | {
        "rope_parameters": scaling | {"rope_theta": 500}
    }
    model_config = recognize(newer, "model")[1]
    assert model_config.layers[0].mixer.rope == Rope(500, RopeScaling(2))
    assert model_config == recognize(LLAMA | {"rope_scaling": scaling}, "model")[1]


def test_both_spellings_of_gemma_3_agree():
    sizes = {"model_type": "gemma3_text", "num_hidden_layers": 4, "sliding_window": 8}
    scaling = {"rope_type": "linear", "factor": 8.0}
    older = {
        "rope_theta": 900.0,
        "rope_scaling": scaling,
        "rope_local_base_freq": 70.0,
        "sliding_window_pattern": 3,
    }
    newer = {
        "rope_parameters": {
            "full_attention": scaling | {"rope_theta": 900.0},
            "sliding_attention": {"rope_theta": 70.0},
        },
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
    }
    model_config = recognize(sizes | older, "model")[1]
    assert model_config == recognize(sizes | newer, "model")[1]
    local, full = (8, Rope(70)), (None, Rope(900, RopeScaling(8)))
    assert [(layer.mixer.window, layer.mixer.rope) for layer in model_config.layers] == [
        local,
        local,
        full,
        local,
    ]
    assert with_older_spelling(sizes | newer) == sizes | newer


def test_a_single_rotation_is_repeated_in_the_older_spelling():
    scaling = {"rope_type": "linear", "factor": 2.0}
    config = LLAMA | {"rope_parameters": scaling | {"rope_theta": 70.0}}
    repeated = with_older_spelling(config)
    assert repeated == config | {"rope_theta": 70.0, "rope_scaling": scaling}


def test_dropout_is_reported():
    assert recognize(LLAMA | {"attention_dropout": 0.1}, "model")[2] == ["attention_dropout = 0.1"]


SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 7}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
QWEN_WINDOWS = SIZES | {"use_sliding_window": True, "max_window_layers": 3}
OWN_FIELDS = {
    "gemma3": {"text_config": SIZES},
    "gpt_bigcode": {"vocab_size": 50, "n_embd": 32, "n_head": 4, "n_layer": 7},
    "qwen2": QWEN_WINDOWS,
    "mixtral": SIZES | {"rope_scaling": YARN},
    "deepseek_v3": SIZES | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
    "granitemoehybrid": SIZES | {"layer_types": ["attention", "mamba"] * 3 + ["mamba"], "mamba_n_heads": 4},
    **{
        name: {"text_config": SIZES}
        for name in ("gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")
    },
    "qwen3": QWEN_WINDOWS,
    "qwen3_moe": SIZES | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_model_type_writes_what_it_read_and_can_repeat_layers(model_type):
    config = {"model_type": model_type} | OWN_FIELDS.get(model_type, SIZES)
    family, model, _ = recognize(config, "model")
    if family.write_config:
        assert recognize(describe(model, [model_type])[1], "model")[1] == model

    deeper = dataclasses.replace(model, layers=model.layers[:5] + model.layers[2:])
    assert recognize(with_layers(family, config, deeper), "model")[1] == deeper
