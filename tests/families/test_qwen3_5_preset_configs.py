"""What Qwen3.5's presets may say, and what is refused. tests/peers/test_qwen3_5_presets.py has the logits."""

import pytest

from tests.support import newer, presets
from tpu_tune import UserError, families
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.preset import serialized
from tpu_tune.families.qwen3_5.towers import Qwen35Towers


def config(**changes):
    name, settings = presets.QWEN3_5_CASES["qwen3.5-moe"]
    return serialized(f"{name}Backbone", presets.sizes_of(name) | settings | changes)


@pytest.mark.parametrize(
    "change",
    [
        {"partial_rotary_factor": 1.5},
        {"partial_rotary_factor": 0.2},
        {"top_k": 5},
        {"linear_num_key_heads": 3},
        {"layer_types": [presets.LOCAL] * 2},
        {"norm_top_k_prob": True},
    ],
    ids=str,
)
def test_a_backbone_that_is_not_implemented_is_refused(change):
    with pytest.raises(UserError, match=f"has {next(iter(change))} = "):
        families.recognize_preset(config(**change), "x")


@pytest.mark.parametrize(("size", "window"), [(32_768, None), (7, 7)])
def test_only_a_window_below_the_default_counts(size, window):
    form, model, _ = families.recognize_preset(config(sliding_window_size=size), "x")
    assert model.attentions[0].window == window
    assert bool(form.caveat(model)) == bool(window)


@pytest.mark.parametrize(
    ("name", "hf_id"),
    [
        ("qwen3_5_0.8b_base", "Qwen/Qwen3.5-0.8B-Base"),
        ("qwen3_5_9b", "Qwen/Qwen3.5-9B"),
        ("qwen3_8_27b", "Qwen/Qwen3.8-27B"),
        ("qwen3_5_moe_35b_a3b_base", "Qwen/Qwen3.5-35B-A3B-Base"),
        ("qwen3_6_moe_35b_a3b", "Qwen/Qwen3.6-35B-A3B"),
    ],
)
def test_a_preset_holds_each_published_size_and_has_its_id(name, hf_id):
    model = families.known_config(name)
    assert families.describe_preset(model, "qwen3_5", ())[1] == model
    assert families.hf_id(f"kaggle://keras/qwen3-5/keras/{name}/1") == hf_id


def test_attention_biases_cannot_go_to_keras_hub():
    model = families.recognize(newer.CONFIGS["qwen3.5-moe"], "x")[1]
    with pytest.raises(UserError, match=r"Qwen3_5MoeBackbone would differ in mixer\.qkv_bias"):
        families.describe_preset(model, "qwen3_5_moe_text", ())


@pytest.mark.parametrize(
    ("field", "change"),
    [("hidden_act", {"hidden_act": "silu"}), ("rope_theta", {"rope_parameters": {"rope_theta": 100.0}})],
)
def test_a_tower_that_keras_hub_would_compute_differently_is_refused(field, change):
    with pytest.raises(UserError, match=f"{field} = .*--format hf"):
        Qwen35Towers.backbone_fields(ConfigReader({"vision_config": change}, "x"), hidden=64)


def test_a_tower_without_rotary_sections_cannot_go_to_transformers():
    towers = Qwen35Towers.of_preset(config(mrope_section=None, vision_encoder={"config": {}}), "x")
    with pytest.raises(UserError, match=r"mrope_section = None.*--format keras-hub"):
        towers.in_hf_config({}, lambda _: None)
