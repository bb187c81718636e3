"""Gemma 4 between KerasHub and transformers, with its towers."""

import json

import jax
import keras_hub
import numpy as np
import pytest
import torch
import transformers

import tpu_tune
from tests.peers import consumers, saved
from tests.peers.saved import IDS, assert_close
from tests.support import presets, runs
from tests.support.presets import GLOBAL, LOCAL
from tpu_tune import UserError
from tpu_tune.checkpoints.formats import h5_files

TEXT = {"vocab_size": presets.VOCAB, "hidden_size": 64, "intermediate_size": 96, "sliding_window": 7}
TEXT |= {"num_hidden_layers": 4, "layer_types": [LOCAL, GLOBAL] * 2, "final_logit_softcapping": 3.0}
TEXT |= {"num_key_value_heads": 2, "head_dim": 8, "global_head_dim": 16, "rms_norm_eps": 1e-3}
TEXT["rope_parameters"] = {
    LOCAL: {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
    GLOBAL: {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
}
SHARED = TEXT | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": presets.VOCAB + 8}
SHARED |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
KEYS_AS_VALUES = TEXT | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MOE = KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
MOE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8, "patch_size": 4}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pooling_kernel_size": 2}
VISION |= {"position_embedding_size": 40}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 24}
AUDIO |= {"subsampling_conv_channels": [8, 2], "attention_chunk_size": 3, "attention_context_left": 3}
HF_CASES = {
    "both-towers": ("gemma4", {"text_config": SHARED, "vision_config": VISION, "audio_config": AUDIO}),
    "moe-and-vision": ("gemma4", {"text_config": MOE, "vision_config": VISION}),
    "unified-text": ("gemma4_unified_text", KEYS_AS_VALUES),
}


def save_hf(folder, model_type, settings):
    presets.tokenizer("Gemma4").save_assets(str(folder.parent))
    (folder.parent / "vocabulary.spm").rename(folder.parent / "tokenizer.model")
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder.parent)
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    config.image_token_id, config.audio_token_id = tokenizer.convert_tokens_to_ids(["<|image|>", "<|audio|>"])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        tensor += 0.1 * torch.randn_like(tensor)
        if name.endswith(("put_min", "put_max")):
            tensor.copy_(tensor.sign() * (0.5 + 0.2 * torch.rand(())))
    model.save_pretrained(folder)
    return folder


def convert(source, output, format):
    return tpu_tune.export(tpu_tune.load(source, simulate=1), output, format=format)


def plain(ids):
    """Without the tokens that stand for media, which are among the vocabulary's first."""
    return np.maximum(ids, 4 + len(presets.GEMMA4_TOKENS))


def assert_same_with_media(backbone, model):
    """KerasHub's and transformers' logits for a text with an image in it, and a sound if they can hear."""
    ids = plain(IDS[:2, :20])
    inputs = presets.gemma4_media_inputs(backbone, ids)
    ids[inputs["vision_mask"] == 1] = model.config.image_token_id
    media = {
        "pixel_values": inputs["pixel_values"][:, 0],
        "image_position_ids": inputs["pixel_position_ids"][:, 0],
        "mm_token_type_ids": inputs["vision_mask"],
    }
    if backbone.audio_encoder:
        ids[inputs["audio_mask"] == 1] = model.config.audio_token_id
        media["input_features"] = inputs["audio_mel"][:, 0]
        media["input_features_mask"] = inputs["audio_mel_mask"][:, 0] == 1
    with torch.no_grad():
        theirs = model(torch.tensor(ids), **{name: torch.tensor(x) for name, x in media.items()}).logits
    logits = jax.jit(lambda given: backbone.token_embedding(backbone(given), reverse=True))
    assert_close(logits({name: inputs[name] for name in backbone.input}), theirs.numpy())


def test_a_preset_with_both_towers_goes_to_transformers_and_back(tmp_path):
    towers = presets.gemma4_towers(num_layers=1)
    backbone = presets.save(tmp_path / "preset", "gemma4-shared", **towers)
    hf = convert(tmp_path / "preset", tmp_path / "hf", "hf")
    assert_same_with_media(backbone, saved.loaded(hf))
    back = convert(hf, tmp_path / "back", "keras-hub")
    assert "Gemma4CausalLM.from_preset" in (back / "README.md").read_text()
    again = keras_hub.models.Backbone.from_preset(str(back))
    for one, other in zip(backbone.weights, again.weights, strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy(), one.path)
    for tower in ("vision_encoder", "audio_encoder"):
        one, other = (getattr(model, tower).get_config() for model in (backbone, again))
        assert {name for name in one if one[name] != other[name]} <= {"name", "image_size"}
    pixels = transformers.Gemma4ImageProcessorPil.from_pretrained(hf)
    assert (pixels.patch_size, pixels.pooling_kernel_size) == (4, 2)
    assert transformers.AutoFeatureExtractor.from_pretrained(hf).feature_size == 8


@pytest.mark.long
@pytest.mark.parametrize("case", presets.GEMMA4_CASES)
def test_a_preset_is_tuned_on_a_mesh_and_exported_to_every_format(case, id_rows, tmp_path):
    towers = {}
    if case == "gemma4-shared":
        towers = presets.gemma4_towers()
    elif case == "gemma4-moe":
        vision = presets.gemma4_vision_encoder(use_clipped_linears=False, standardize=False)
        towers = {"vision_encoder": vision, "use_vision_bidirectional_attention": True}
    ids = plain(IDS)
    theirs = presets.logits(presets.save(tmp_path / "base", case, **towers), ids)
    place = {"mesh": "expert=2,model=2" if case == "gemma4-moe" else "fsdp=2,model=2", "simulate": 4}
    assert_close(tpu_tune.load(tmp_path / "base", **place)(ids), theirs)
    run = runs.train(tmp_path / "base", id_rows, tmp_path / "run", steps=2, **place)
    tuned = run.model(ids)
    assert np.abs(tuned - theirs).max() > 0.05
    tokens = [[int(i) for i in presets.tokenizer("Gemma4")(text)] for text in presets.TEXT[:2]]
    for kind in ("hf", "peft", "keras-hub"):
        consumer = consumers.in_keras_hub if kind == "keras-hub" else consumers.in_transformers
        logits, their_tokens = consumer(kind, str(run.export(tmp_path / kind, format=kind)), ids)
        assert_close(tuned, logits)
        assert their_tokens == tokens
    if towers:
        backbone = keras_hub.models.Backbone.from_preset(str(tmp_path / "keras-hub"))
        assert_same_with_media(backbone, saved.loaded(tmp_path / "hf"))


@pytest.mark.long
@pytest.mark.parametrize("case", HF_CASES)
def test_kerashub_matches_and_generates_from_a_tuned_hugging_face_model(case, id_rows, tmp_path):
    base, ids = save_hf(tmp_path / "base", *HF_CASES[case]), plain(IDS)
    run = runs.train(base, id_rows, tmp_path / "run", steps=2, method="full")
    model = keras_hub.models.Gemma4CausalLM.from_preset(
        str(run.export(tmp_path / "preset", format="keras-hub")), preprocessor=None
    )
    theirs = saved.loaded(run.export(tmp_path / "hf"))
    assert_close(presets.logits(model.backbone, ids), run.model(ids))
    if model.backbone.vision_encoder:
        assert_same_with_media(model.backbone, theirs)
    prompt = {"token_ids": ids[:1, :20], "padding_mask": np.arange(20)[None] < 9}
    written = np.array(model.generate(prompt, stop_token_ids=None)["token_ids"], np.int64)
    with torch.no_grad():
        hidden = theirs.get_decoder()(torch.tensor(written)).last_hidden_state
        assert theirs.lm_head(hidden)[0, 8:-1].argmax(-1).tolist() == written[0, 9:].tolist()


@pytest.mark.long
def test_a_model_in_memory_brings_its_adapters(id_rows, tmp_path):
    backbone = presets.backbone("gemma4-shared", **presets.gemma4_towers())
    backbone.enable_lora(rank=2, target_layer_names=["query", "value", "per_layer_up_proj"])
    for variable in backbone.trainable_weights:
        variable.assign(0.1 * np.random.default_rng(0).normal(size=variable.shape))
    model, ids = keras_hub.models.Gemma4CausalLM(None, backbone), plain(IDS)
    assert_close(tpu_tune.load(model, simulate=1)(ids), presets.logits(backbone, ids))
    run = runs.train(model, id_rows, tmp_path / "run", steps=2)
    adapter = run.export(tmp_path / "peft", format="peft")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["r"] == 2
    assert "per_layer_projection" in str(config["target_modules"])
    assert "gate_proj" not in str(config["target_modules"])
    preset = keras_hub.models.Backbone.from_preset(str(run.export(tmp_path / "preset", format="keras-hub")))
    assert_close(presets.logits(preset, ids), run.model(ids))


@pytest.mark.long
def test_bfloat16_shards_go_in_and_out_unchanged(tmp_path, monkeypatch):
    towers = presets.gemma4_towers(dtype="bfloat16")
    backbone = presets.save(tmp_path / "in", "gemma4-moe", max_shard_size=1e-4, dtype="bfloat16", **towers)
    monkeypatch.setattr(h5_files.write_model, "__defaults__", (60_000,))
    hf = convert(tmp_path / "in", tmp_path / "hf", "hf")
    out = convert(hf, tmp_path / "out", "keras-hub")
    assert len(list(out.glob("*.h5"))) > 2
    again = keras_hub.models.Backbone.from_preset(str(out), dtype="bfloat16")
    for one, other in zip(backbone.weights, again.weights, strict=True):
        np.testing.assert_array_equal(*(v.numpy().astype("bfloat16") for v in (one, other)), one.path)


@pytest.mark.long
def test_the_weights_of_a_unified_models_media_are_not_dropped(tmp_path):
    vision = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16}
    settings = {"text_config": KEYS_AS_VALUES, "vision_config": vision}
    with pytest.raises(UserError, match=r"gemma4_unified.*cannot hold its vision.*--format hf"):
        convert(save_hf(tmp_path / "base", "gemma4_unified", settings), tmp_path / "out", "keras-hub")
    assert not (tmp_path / "out").exists()
