"""Dense layers among sparse ones. The names and shapes are those that transformers and KerasHub save."""

import pytest

from tpu_tune import UserError
from tpu_tune.families import describe, describe_preset, recognize, recognize_preset
from tpu_tune.model.weight_table import parameter_count

HF = {"model_type": "qwen3_moe", "vocab_size": 40, "num_hidden_layers": 4, "hidden_size": 16}
HF |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 20}
HF |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
PRESET = {"vocabulary_size": 40, "num_layers": 4, "hidden_dim": 16}
PRESET |= {"num_query_heads": 2, "num_key_value_heads": 1, "intermediate_dim": 20}
PRESET |= {"num_experts": 3, "top_k": 2, "moe_intermediate_dim": 6}


def read_hf(fields):
    return recognize(HF | fields, "model")[:2]


def read_preset(fields):
    return recognize_preset({"class_name": "Qwen3MoeBackbone", "config": PRESET | fields}, "model")[:2]


def mlp_tensors(family, model, layer):
    return {
        name: stored.shape
        for stored in family.storage(model)
        if "mlp" in stored.pattern and layer in stored.layers
        for name in stored.names(layer)
    }


@pytest.mark.parametrize(
    ("fields", "sparse", "written"),
    [
        ({"mlp_only_layers": None}, (0, 1, 2, 3), (1, [])),
        ({"mlp_only_layers": [2, 0, 2]}, (1, 3), (2, [])),
        ({"mlp_only_layers": [0]}, (1, 2, 3), (1, [0])),
        ({"decoder_sparse_step": 3}, (2,), (3, [])),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [0, 3]}, (1,), (2, [3])),
        ({"mlp_only_layers": [0, 1, 2, 3]}, (), (1, [0, 1, 2, 3])),
        ({"decoder_sparse_step": 5}, (), (1, [0, 1, 2, 3])),
        ({"num_experts": 0}, (), (1, [0, 1, 2, 3])),
    ],
)
def test_both_forms_read_and_write_which_layers_have_experts(fields, sparse, written):
    _, model = read_hf(fields)
    assert model.expert_layers == sparse
    assert [layer.mlp.width for layer in model.layers] == [6 if n in sparse else 20 for n in range(4)]
    assert read_preset(fields)[1] == model

    hf_config, preset_config = describe(model, ["qwen3_moe"])[1], describe_preset(model, "qwen3_moe", [])[2]
    assert preset_config["class_name"] == "Qwen3MoeBackbone"
    for config in (hf_config, preset_config["config"]):
        assert (config["decoder_sparse_step"], config["mlp_only_layers"]) == written


@pytest.mark.parametrize("read", [read_hf, read_preset])
@pytest.mark.parametrize("value", [0, "1", [4], [-1], [True], [1.0], ["1"], [[1]], {"1": 1}])
def test_a_bad_list_of_layers_is_refused(read, value):
    with pytest.raises(UserError, match=r"mlp_only_layers = .*a list of layer numbers from 0 to 3"):
        read({"mlp_only_layers": value})


@pytest.mark.parametrize("read", [read_hf, read_preset])
def test_a_bad_step_is_refused(read):
    with pytest.raises(UserError, match="decoder_sparse_step = 0: it must be a whole number above 0"):
        read({"decoder_sparse_step": 0})


def test_the_parameter_count():
    outside = 2 * 40 * 16 + 16
    attention_and_norms = 2 * 16 * 16 + 2 * 16 * 8 + 2 * 8 + 2 * 16
    dense, sparse = 3 * 16 * 20, 16 * 3 + 3 * (3 * 16 * 6)
    _, model = read_hf({"mlp_only_layers": [1]})
    assert parameter_count(model) == outside + 4 * attention_and_norms + dense + 3 * sparse


def test_hugging_face_tensors_have_the_number_of_their_layer():
    family, model = read_hf({"decoder_sparse_step": 2})
    assert mlp_tensors(family, model, 2) == {
        "model.layers.2.mlp.gate_proj.weight": (20, 16),
        "model.layers.2.mlp.up_proj.weight": (20, 16),
        "model.layers.2.mlp.down_proj.weight": (16, 20),
    }
    assert mlp_tensors(family, model, 3) == {
        "model.layers.3.mlp.gate.weight": (3, 16),
        **{f"model.layers.3.mlp.experts.{expert}.gate_proj.weight": (6, 16) for expert in range(3)},
        **{f"model.layers.3.mlp.experts.{expert}.up_proj.weight": (6, 16) for expert in range(3)},
        **{f"model.layers.3.mlp.experts.{expert}.down_proj.weight": (16, 6) for expert in range(3)},
    }


def test_keras_hub_variables_have_the_number_of_their_layer():
    family, model = read_preset({"decoder_sparse_step": 2})
    layer = "layers/qwen3_moe_transformer_decoder"
    assert mlp_tensors(family, model, 0) == {
        f"{layer}/mlp/_feedforward_gate_dense/vars/0": (16, 20),
        f"{layer}/mlp/_feedforward_intermediate_dense/vars/0": (16, 20),
        f"{layer}/mlp/_feedforward_output_dense/vars/0": (20, 16),
    }
    assert mlp_tensors(family, model, 1) == {
        f"{layer}_1/mlp/_sparse_feedforward_gate_dense/vars/0": (16, 3),
        f"{layer}_1/mlp/expert_bank/vars/0": (3, 16, 12),
        f"{layer}_1/mlp/expert_bank/vars/1": (3, 6, 16),
    }
