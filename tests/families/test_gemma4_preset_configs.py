"""What Gemma 4's presets may say, and what is refused. tests/peers/test_gemma4_presets.py has the numbers."""

import json

import h5py
import numpy as np
import pytest

import tpu_tune
from tests.support import models, presets
from tpu_tune import UserError, families
from tpu_tune.checkpoints.formats import h5_files
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.preset import serialized
from tpu_tune.families.gemma4.towers import Gemma4Towers


def config(case="gemma4-shared", **changes):
    return serialized("Gemma4Backbone", presets.SIZES | presets.GEMMA4_CASES[case] | changes)


def write_preset(folder, **task):
    """With weights of zero."""
    models.write_config(folder, config())
    storage = open_model(str(folder)).source.storage
    zeros = {
        name: np.zeros(stored.shape, "f")
        for stored in storage
        for layer in stored.layers
        for name in stored.names(layer)
    }
    h5_files.write_model(folder, zeros.items())
    (folder / "task.json").write_text(json.dumps(serialized("Gemma4CausalLM", task)))
    return str(folder)


@pytest.mark.parametrize(
    "change",
    [
        {"attention_logit_soft_cap": 50.0},
        {"use_bidirectional_attention": True},
        {"is_embedding_model": True},
        {"use_sliding_window_attention": False},
        {"num_kv_shared_layers": 3},
        {"num_global_key_value_heads": 3},
        {"global_rope_partial_rotary_factor": 0.1},
        {"vocab_size_per_layer_input": 100},
        {"layer_types": [presets.LOCAL]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_backbone_that_is_not_implemented_is_refused(change):
    with pytest.raises(UserError, match=f"has {next(iter(change))} = "):
        families.recognize_preset(config(**change), "x")


@pytest.mark.parametrize("name", ["gemma4_2b", "gemma4_4b", "gemma4_26b_a4b", "gemma4_31b"])
def test_a_preset_holds_each_published_size(name):
    model = families.known_config(name)
    form, read_back, _ = families.describe_preset(model, "gemma4", [])
    assert (form.backbone, read_back) == ("Gemma4Backbone", model)


def test_presets_name_their_hugging_face_models():
    names = ["gemma4_2b", "gemma4_instruct_4b", "gemma4_instruct_26b_a4b", "gemma4_31b"]
    ids = [families.hf_id(f"kaggle://keras/gemma4/keras/{name}/2") for name in names]
    assert ids == [f"google/gemma-4-{size}" for size in ("E2B", "E4B-it", "26B-A4B-it", "31B")]


def test_a_last_layer_that_is_local_cannot_go_to_transformers(tmp_path):
    models.write_config(tmp_path, config("gemma4-moe", layer_types=[presets.GLOBAL, presets.LOCAL]))
    with pytest.raises(UserError, match=r"No model type of transformers.*--format keras-hub"):
        open_model(str(tmp_path)).source.as_hf()


@pytest.mark.parametrize(
    ("tower", "field", "value"),
    [
        ("vision", "head_dim", 32),
        ("vision", "hidden_activation", "relu"),
        ("audio", "hidden_act", "relu"),
        ("audio", "use_clipped_linears", False),
        ("audio", "attention_context_right", 2),
        ("audio", "attention_chunk_size", 6),
        ("audio", "rms_norm_eps", 1e-3),
    ],
)
def test_a_tower_that_kerashub_computes_otherwise_is_refused(tower, field, value):
    hf_config = ConfigReader({"model_type": "gemma4", f"{tower}_config": {field: value}}, "config")
    with pytest.raises(UserError, match=rf"{tower}_config\.{field} = .*--format hf"):
        Gemma4Towers.backbone_fields(hf_config, hidden=64)


@pytest.mark.parametrize(
    ("field", "value"),
    [("reduction_factor", 2), ("input_feat_size", 80), ("output_proj_dims", None), ("chunk_size", 6)],
)
def test_a_tower_that_transformers_computes_otherwise_is_refused(tmp_path, field, value):
    models.write_config(tmp_path, config(audio_encoder=serialized("Gemma4AudioEncoder", {field: value})))
    with pytest.raises(UserError, match=f"{field} = .*--format keras-hub"):
        open_model(str(tmp_path)).source.as_hf()


def test_a_cap_in_the_task_is_not_ignored(tmp_path, capsys):
    assert open_model(write_preset(tmp_path, final_logit_cap=3.0)).source.tensors
    assert "caps the logits a second time" in " ".join("".join(capsys.readouterr()).split())
    with pytest.raises(UserError, match=r"task\.json .*final_logit_cap = 5\.0.*final_logit_soft_cap"):
        tpu_tune.load(write_preset(tmp_path, final_logit_cap=5.0), simulate=1)


def test_only_keys_that_a_layer_never_reads_may_be_spare(tmp_path):
    def add(group):
        with h5py.File(tmp_path / h5_files.SINGLE, "a") as file:
            file[f"layers/gemma4_text_decoder_block_2/{group}/vars/0"] = np.zeros(8, "f")

    preset = write_preset(tmp_path)
    add("attention/key_norm")
    assert open_model(preset).source.tensors
    add("pre_ffw_norm_moe")
    with pytest.raises(UserError, match="pre_ffw_norm_moe/vars/0, which the model would not use"):
        tpu_tune.load(preset, simulate=1)


@pytest.mark.parametrize(
    ("case", "thought"), [("gemma4-shared", ""), ("gemma4-moe", "<|channel>thought\n<channel|>")]
)
def test_an_instruction_tuned_preset_chats_in_its_familys_format(tmp_path, case, thought):
    folder = tmp_path / "gemma4_instruct"
    theirs = presets.tokenizer("Gemma4")
    theirs.save_to_preset(str(folder))
    models.write_config(folder, config(case))
    tokenizer = open_model(str(folder)).tokenizer()
    expected = [
        theirs.start_token_id,
        *map(int, theirs("<|turn>user\nWho?<turn|>\n<|turn>model\n" + thought)),
    ]
    assert tokenizer.encode_prompt("Who?", chat=True) == expected
    assert theirs.token_to_id("<turn|>") in tokenizer.stop_ids
