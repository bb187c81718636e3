import pytest

from tests.support.models import GEMMA, LLAMA
from tpu_tune import UserError
from tpu_tune.families import recognize


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "bert"}, "'bert'.*gemma, llama"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_scaling = .*yarn"),
        ({"rope_parameters": {"rope_theta": 1e4, "mscale": 2}}, "rope_parameters.mscale = 2"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attention_dropout": 0.1}, "attention_dropout = 0.1"),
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
    assert recognize(LLAMA | extra, "model")[1].rope_theta == 500


def test_both_spellings_of_rope_agree():
    scaling = {"rope_type": "linear", "factor": 2.0}
    newer = {k: v for k, v in LLAMA.items() if k != "rope_theta"} | {
        "rope_parameters": scaling | {"rope_theta": 500}
    }
    spec = recognize(newer, "model")[1]
    assert (spec.rope_theta, spec.rope_scaling.factor) == (500, 2)
    assert spec == recognize(LLAMA | {"rope_scaling": scaling}, "model")[1]
