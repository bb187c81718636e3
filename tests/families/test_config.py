import pytest

from tests.support.models import GEMMA, LLAMA
from tpu_tune import UserError
from tpu_tune.families import recognize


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
    assert recognize(LLAMA | extra, "model")[1].rope.theta == 500


def test_both_spellings_of_rope_agree():
    scaling = {"rope_type": "linear", "factor": 2.0}
    newer = {k: v for k, v in LLAMA.items() if k != "rope_theta"} | {
        "rope_parameters": scaling | {"rope_theta": 500}
    }
    model_config = recognize(newer, "model")[1]
    assert (model_config.rope.theta, model_config.rope.scaling.factor) == (500, 2)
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
    assert (model_config.local, model_config.local_rope.theta, model_config.local_rope.scaling) == (
        (True, True, False, True),
        70,
        None,
    )


def test_dropout_is_reported():
    assert recognize(LLAMA | {"attention_dropout": 0.1}, "model")[2] == ["attention_dropout = 0.1"]
