import dataclasses

import pytest

from tests.support import models
from tpu_tune import UserError
from tpu_tune.families import known_config, recognize
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.lora import Lora
from tpu_tune.model.patterns import Repeat, find_pattern, layer_kinds, period
from tpu_tune.model.variables import lay_out
from tpu_tune.model.weight_table import lora_targets, quantized_paths, trained_paths, weights
from tpu_tune.sharding.mesh import absent_mesh
from tpu_tune.sharding.rules import read_rules

QWEN = recognize(models.QWEN3_MOE, "qwen")[1]


def test_a_stack_has_a_row_for_each_layer_with_that_weight():
    table = weights(QWEN)
    assert table["decoder_block/attention/query/kernel"].array_shape == (4, 8, 48, 8)
    assert table["decoder_block/ffw_linear/kernel"].layers == (0, 3)
    assert table["decoder_block/experts/ffw_linear/kernel"].layers == (1, 2)


def test_a_second_shape_gets_a_second_stack_which_the_default_layout_covers():
    small, large = (LayerConfig(Attention(heads=4, kv_heads=2, head_dim=d), Mlp(width=32)) for d in (8, 16))
    config = ModelConfig(vocab=64, hidden=16, max_positions=32, layers=(small, large, small))
    layout = lay_out(
        config, read_rules("default"), absent_mesh({"fsdp": 2, "model": 2}), "float32", training=True
    )
    keys = {p.variable.path: p for p in layout.placements if p.variable.path.endswith("key/kernel")}
    assert {path: p.variable.shape for path, p in keys.items()} == {
        "decoder_block/attention/key/kernel": (2, 2, 16, 8),
        "decoder_block_b/attention/key/kernel": (1, 2, 16, 16),
    }
    assert {p.axes for p in keys.values()} == {(None, "model", "fsdp", None)}
    assert keys["decoder_block_b/attention/key/kernel"].variable.row_names == (
        "decoder_block_1/attention/key/kernel",
    )
    assert weights(config)["decoder_block/ffw_linear/kernel"].layers == (0, 1, 2)


def test_roles_say_what_trains_decays_and_is_quantized():
    config = QWEN.with_experts(dataclasses.replace(QWEN.experts, bias_rate=0.1))
    config = dataclasses.replace(config, lora=Lora(2, 4.0, ("ffw_linear",)), quantize="int8")
    assert {path.removeprefix("decoder_block/") for path in trained_paths(config)} == {
        *("ffw_linear/lora_a", "ffw_linear/lora_b", "experts/ffw_linear/lora_a", "experts/ffw_linear/lora_b"),
        "router/bias",
    }
    for path, weight in weights(config).items():
        assert weight.decays == (not path.endswith(("/scale", "/bias")))
        assert (path in quantized_paths(config)) == (path.endswith("/kernel") and "router" not in path)


@pytest.mark.parametrize(
    ("model", "names", "targets"),
    [
        ("gemma_2b_en", ["v_proj", "query"], ("query", "value")),
        (
            "gemma_2b_en",
            ["up_proj", "down_proj", "o_proj"],
            ("attention_output", "ffw_gating_2", "ffw_linear"),
        ),
        ("mixtral_8_7b_en", ["gate_proj", "w3"], ("ffw_gating", "ffw_gating_2")),
        ("ibm-granite/granite-34b-code-base", ["c_attn"], ("query", "key", "value")),
    ],
)
def test_lora_targets_take_the_usual_names(model, names, targets):
    assert lora_targets(names, known_config(model)) == targets


def test_all_linear_is_all_and_a_missing_projection_is_refused():
    ungated = known_config("ibm-granite/granite-34b-code-base")
    assert lora_targets(["all-linear"], ungated) == lora_targets(["all"], QWEN)
    with pytest.raises(UserError, match="'up_proj' matches no kernel"):
        lora_targets(["q_proj", "up_proj"], ungated)


@pytest.mark.parametrize(
    ("kinds", "pattern"),
    [
        ([0] * 5, (Repeat(5, (0,)),)),
        ([0] * 3 + [1] * 58, (Repeat(3, (0,)), Repeat(58, (1,)))),
        ([0, 0, 0, 1] * 8, (Repeat(8, (Repeat(3, (0,)), 1)),)),
        ([0, 0, 1, 0, 1, 0, 1, 0], (Repeat(2, (0,)), Repeat(3, (1, 0)))),
        ([0, 1, 1, 0], (0, Repeat(2, (1,)), 0)),
    ],
)
def test_repeats_become_loops(kinds, pattern):
    assert find_pattern(kinds) == pattern


def test_local_and_global_attention_share_a_program_and_so_any_pipeline():
    gemma = known_config("gemma3_27b")
    (kind,) = layer_kinds(gemma)
    assert ([variant.window for variant in kind.variants], period(gemma)) == ([1024, None], 1)
