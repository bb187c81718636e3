import dataclasses

import pytest

from tests.support.models import GEMMA, LLAMA
from tpu_tune import UserError
from tpu_tune.families import MODEL_TYPES, describe, recognize
from tpu_tune.families.common.hf import with_rope_theta
from tpu_tune.model.layers.rope import Rope, RopeScaling


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "bert"}, "'bert'.*gemma, gemma2, .*qwen3"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_scaling.rope_type = .yarn"),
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
    assert with_rope_theta(sizes | newer, model_config) == sizes | newer


def test_a_single_rotation_is_repeated_in_the_older_spelling():
    scaling = {"rope_type": "linear", "factor": 2.0}
    config = LLAMA | {"rope_parameters": scaling | {"rope_theta": 70.0}}
    repeated = with_rope_theta(config, recognize(config, "model")[1])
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
    "qwen3": QWEN_WINDOWS,
    "qwen3_moe": SIZES | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_model_type_writes_what_it_read_and_can_repeat_layers(model_type):
    config = {"model_type": model_type} | OWN_FIELDS.get(model_type, SIZES)
    family, model, _ = recognize(config, "model")
    assert recognize(describe(model, [model_type])[1], "model")[1] == model

    deeper = dataclasses.replace(model, layers=model.layers[:5] + model.layers[2:])
    assert recognize(family.with_layers(config, deeper), "model")[1] == deeper
