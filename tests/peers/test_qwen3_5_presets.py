"""Qwen3.5 between KerasHub and transformers, with its vision tower and its chat templates."""

import json

import jax
import keras_hub
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

import tpu_tune
from tests.peers import consumers, saved
from tests.peers.saved import IDS, assert_close
from tests.peers.test_chat_formats import published
from tests.support import chats, data, newer, presets, runs
from tpu_tune import UserError
from tpu_tune.checkpoints.formats import h5_files
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.data.chat import templates
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.tokenization.tokenizer import Tokenizer

PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "patch_size": 4}
PIXELS |= {"size": {"shortest_edge": 64, "longest_edge": 4096}}
IMAGE = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


def convert(source, output, format):
    return tpu_tune.export(tpu_tune.load(source, simulate=1), output, format=format)


def logits(backbone, ids=IDS):
    """KerasHub's delta rule is too many small operations to run one by one."""
    forward = jax.jit(lambda given: backbone.token_embedding(backbone(given), reverse=True))
    return np.asarray(forward(presets.text_inputs(backbone, ids)))


def hf_tokenizer(joins_line_ends=False):
    pairs = presets.byte_pairs(*presets.QWEN3_5_TOKENS)
    merges = [tuple(merge.split()) for merge in pairs["merges"]]
    vocabulary = dict(pairs["vocabulary"])
    if joins_line_ends:  # As the real one does, so that an empty block changes the prompt's last token.
        vocabulary["ĊĊ"] = len(vocabulary)
        merges.insert(0, ("Ċ", "Ċ"))
    tokenizer = transformers.Qwen3_5Tokenizer(vocabulary, merges, eos_token="<|im_end|>")
    markers = [token for token in pairs["vocabulary"] if token.startswith("<|")]
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in presets.QWEN3_5_TOKENS[4:]])
    return tokenizer


def save_hf(folder, name, template="qwen3_5_think", **text_changes):
    settings = json.loads(json.dumps(newer.CONFIGS[name]))
    text = settings.get("text_config", settings)
    text |= {"attention_bias": False, "num_hidden_layers": 2, **text_changes}
    text["layer_types"] = ["linear_attention", "full_attention"]
    config = transformers.AutoConfig.for_model(**settings)
    tokenizer = hf_tokenizer()
    tokenizer.chat_template = published(template)
    tokenizer.save_pretrained(folder)
    config.image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    torch.manual_seed(0)
    model = saved.auto_class(config).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS))
    return folder


def patches_of(folder):
    """IMAGE as transformers cuts it up, in its own shape and in KerasHub's, and the grid."""
    given = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(IMAGE, return_tensors="np")
    flat = given["pixel_values"]
    return flat, flat.reshape(-1, 3, 2, 4, 4).transpose(0, 2, 3, 4, 1), given["image_grid_thw"]


def assert_same_image_features(backbone, model):
    patches = np.random.default_rng(0).normal(size=(24, 3, 2, 4, 4)).astype("f")
    grid = np.array([[1, 4, 6]])
    with torch.no_grad():
        theirs = model.model.visual(torch.tensor(patches).flatten(1), torch.tensor(grid)).pooler_output
    assert_close(backbone.vision_encoder(patches.transpose(0, 2, 3, 4, 1), grid), theirs.numpy())


def test_a_preset_with_its_vision_tower_goes_to_transformers_and_back(tmp_path):
    backbone = presets.save(tmp_path / "in", "qwen3.5-moe", vision_encoder=presets.qwen3_5_vision_encoder())
    hf = convert(tmp_path / "in", tmp_path / "hf", "hf")
    model = saved.loaded(hf)
    assert_close(logits(backbone), saved.logits(model))
    assert model.config.text_config.rope_parameters["mrope_section"] == [1, 1, 1]
    assert model.config.image_token_id == presets.tokenizer("Qwen3_5").image_token_id
    back = convert(hf, tmp_path / "back", "keras-hub")
    one, other = (h5_files.list_tensors(folder / h5_files.SINGLE) for folder in (tmp_path / "in", back))
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_array_equal(one[name].map(), other[name].map(), name)


@pytest.mark.long
@pytest.mark.parametrize(("case", "has_tower"), [("qwen3.5", True), ("qwen3.5-moe", False)])
def test_a_preset_is_tuned_on_a_mesh_and_exported_to_every_format(case, has_tower, id_rows, tmp_path):
    encoder = presets.qwen3_5_vision_encoder() if has_tower else None
    base = presets.causal_lm(case, vision_encoder=encoder)
    base.save_to_preset(str(tmp_path / "base"))
    theirs = logits(base.backbone)
    place = {"mesh": "expert=2,model=2" if case.endswith("moe") else "fsdp=2,model=2", "simulate": 4}
    assert_close(tpu_tune.load(tmp_path / "base", **place)(IDS), theirs)
    run = runs.train(tmp_path / "base", id_rows, tmp_path / "run", steps=2, **place)
    tuned = run.model(IDS)
    assert np.abs(tuned - theirs).max() > 0.05
    tokens = hf_tokenizer()(presets.TEXT[:2]).input_ids
    for kind in ("hf", "peft"):
        folder = str(run.export(tmp_path / kind, format=kind))
        their_logits, their_tokens = consumers.in_transformers(kind, folder, IDS)
        assert_close(tuned, their_logits)
        assert their_tokens == tokens
    model = keras_hub.models.CausalLM.from_preset(str(run.export(tmp_path / "out", format="keras-hub")))
    assert_close(tuned, logits(model.backbone))
    assert list(model.preprocessor.tokenizer(presets.TEXT[0])) == tokens[0]
    if has_tower:
        assert_same_image_features(model.backbone, saved.loaded(tmp_path / "hf"))


@pytest.mark.long
def test_kerashub_matches_a_hugging_face_model_that_was_tuned_on_chats(tmp_path, capsys):
    base = save_hf(tmp_path / "base", "qwen3.5-vision-moe")
    tensors = safetensors.numpy.load_file(base / "model.safetensors")
    safetensors.numpy.save_file(tensors | {"mtp.fc.weight": np.ones((2, 2), "f")}, base / "model.safetensors")
    rows = [{"messages": chats.with_tools("reasoning_content")}] * 8
    run = runs.train(base, rows, tmp_path / "run", steps=2, method="full", seq_len=256)
    capsys.readouterr()
    preset = run.export(tmp_path / "preset", format="keras-hub")
    said = " ".join("".join(capsys.readouterr()).split())
    assert "mtp.fc.weight and the rest of its tensors are left out" in said
    assert "in another order than it was trained on" in said
    assert "its generate writes other text" in said
    model = keras_hub.models.CausalLM.from_preset(str(preset))
    assert_close(logits(model.backbone), run.model(IDS))
    assert_same_image_features(model.backbone, saved.loaded(base))
    assert model.backbone.mrope_section == [1, 1, 1]
    assert "example_function_name" in open_model(str(preset)).source.tokenizer(Prompting()).template

    # The converter's patches are transformers', but row by row where the encoder takes them in squares.
    flat, patches, _ = patches_of(base)
    converted = np.asarray(model.preprocessor.image_converter._call_ops(IMAGE)["patches"])
    assert np.abs(converted - patches).max() > 1
    assert_close(converted[np.arange(24).reshape(2, 2, 3, 2).transpose(0, 2, 1, 3).ravel()], patches)
    assert_close(patches_of(convert(preset, tmp_path / "back", "hf"))[0], flat)


@pytest.mark.long
def test_kerashub_still_generates_other_tokens_than_its_logits_give():
    """Once this fails, the form's `generation_caveat` can go."""
    model = keras_hub.models.Qwen3_5CausalLM(presets.backbone("qwen3.5"))
    model.compile(sampler="greedy")
    is_prompt = np.broadcast_to(np.arange(20) < 9, (2, 20))
    prompt = {"token_ids": IDS[:, :20] * is_prompt, "padding_mask": is_prompt}
    written = np.array(model.generate(prompt, stop_token_ids=None)["token_ids"])
    assert logits(model.backbone, written)[:, 8:-1].argmax(-1).tolist() != written[:, 9:].tolist()


@pytest.mark.long
def test_a_model_in_memory_brings_its_adapters(id_rows, tmp_path):
    model = presets.causal_lm("qwen3.5-moe", vision_encoder=presets.qwen3_5_vision_encoder())
    targets = ["query", "in_proj_qkv", "out_proj", "feedforward_gate_dense"]
    model.backbone.enable_lora(rank=2, target_layer_names=targets)
    for variable in model.backbone.trainable_weights:
        variable.assign(0.1 * np.random.default_rng(0).normal(size=variable.shape))
    assert_close(tpu_tune.load(model, simulate=1)(IDS), logits(model.backbone))
    run = runs.train(model, id_rows, tmp_path / "run", steps=2)
    adapter = run.export(tmp_path / "peft", format="peft")
    names = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    adapted = {name.split(".lora_")[0].split(".layers.")[1][2:] for name in names}
    assert adapted >= {"self_attn.q_proj", "linear_attn.in_proj_qkv", "linear_attn.out_proj"}
    assert "mlp.shared_expert.gate_proj" in adapted
    assert "linear_attn.in_proj_z" not in adapted
    assert_close(consumers.in_transformers("peft", str(adapter), IDS)[0], run.model(IDS))


@pytest.mark.long
def test_bfloat16_shards_go_in_and_out_unchanged(tmp_path, monkeypatch):
    settings = {"dtype": "bfloat16", "vision_encoder": presets.qwen3_5_vision_encoder()}
    backbone = presets.save(tmp_path / "in", "qwen3.5", max_shard_size=1e-4, **settings)
    monkeypatch.setattr(h5_files.write_model, "__defaults__", (60_000,))
    out = convert(convert(tmp_path / "in", tmp_path / "hf", "hf"), tmp_path / "out", "keras-hub")
    assert len(list(out.glob("*.h5"))) > 2
    again = keras_hub.models.Backbone.from_preset(str(out), dtype="bfloat16")
    for one, other in zip(backbone.weights, again.weights, strict=True):
        np.testing.assert_array_equal(*(v.numpy().astype("bfloat16") for v in (one, other)), one.path)


def varied_chat():
    """With text beside two calls, arguments of every type, and reasoning in an answer's text."""
    arguments = {"city": "Zürich", "days": [1, 2], "exact": True, "by": None, "at": {"hour": 7.5}}
    calls = [{"type": "function", "function": {"name": "sky", "arguments": arguments}}, *chats.CALLS]
    return [
        *chats.with_tools("reasoning_content"),
        {"role": "user", "content": " And there?\n"},
        {"role": "assistant", "content": "I will look.", "tool_calls": calls},
        {"role": "tool", "content": "3"},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "<think>\nLow.\n</think>\n\nNo."},
    ]


def preset_tokenizer(folder, **changes):
    name, settings = presets.QWEN3_5_CASES["qwen3.5"]
    presets.tokenizer(name).save_to_preset(str(folder))
    config = {"class_name": f"{name}Backbone", "config": presets.SIZES | settings | changes}
    (folder / "config.json").write_text(json.dumps(config))
    return open_model(str(folder)).source


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "hidden", "original", "variables"),
    [
        ("qwen3_5_2b", 2048, "qwen3_5_nothink", {}),
        ("qwen3_5_2b", 2048, "qwen3_5_nothink", {"enable_thinking": True}),
        ("qwen3_5_4b", 2560, "qwen3_5_think", {}),
        ("qwen3_5_4b", 2560, "qwen3_5_think", {"enable_thinking": False}),
        ("qwen3_6_27b", 5120, "qwen3_6", {}),
        ("qwen3_8_27b", 5120, "qwen3_8", {"reasoning_effort": "medium"}),
    ],
)
def test_a_preset_prompts_as_the_original_does(tmp_path, name, hidden, original, variables):
    folder = preset_tokenizer(tmp_path / name, hidden_dim=hidden).hf_tokenizer_files[0].parent
    ours, theirs = transformers.AutoTokenizer.from_pretrained(folder), hf_tokenizer()
    theirs.chat_template = published(original)
    chat = varied_chat()[: -1 if original == "qwen3_8" else None]  # That one leaves <think> in the text.
    for first in (0, 1):
        for end in range(2, len(chat) + 1):
            given = {"add_generation_prompt": chat[end - 1]["role"] != "assistant", **variables}
            one, other = (each.apply_chat_template(chat[first:end], **given) for each in (ours, theirs))
            assert one["input_ids"] == other["input_ids"]
    # The tools are listed alike, among instructions in other words.
    one, other = (
        each.apply_chat_template(chat, tools=chats.TOOLS, tokenize=False, **variables)
        for each in (ours, theirs)
    )
    for start, end in (("<tools>", "</tools>"), ("\n\nBe brief.", "\0")):
        assert one[one.index(start) :].split(end)[0] == other[other.index(start) :].split(end)[0]


@pytest.mark.long
def test_a_presets_name_says_whether_it_chats_and_words_keep_their_marks(tmp_path):
    assert preset_tokenizer(tmp_path / "qwen3_5_2b").tokenizer(Prompting()).prompting.chat is None
    base = preset_tokenizer(tmp_path / "qwen3_5_2b_base").tokenizer(Prompting())
    assert base.prompting.chat is False
    into_words = json.loads(base.backend.to_str())["pre_tokenizer"]["pretokenizers"][0]
    assert into_words["pattern"]["Regex"] == PRETOKENIZE_REGEX


CALL = (
    "<tool_call>\n<function=sky>\n<parameter=city>\nBern\n</parameter>\n</function>\n</tool_call><|im_end|>"
)


def chat_tokenizer(folder, template, **prompting):
    text = templates.shipped(template) if template == "qwen3_5" else published(template)
    tokenizer = hf_tokenizer(joins_line_ends=True)
    tokenizer.chat_template = text
    tokenizer.save_pretrained(folder)
    return Tokenizer(folder, [tokenizer.eos_token_id], len(tokenizer), Prompting(**prompting))


@pytest.mark.long
@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_5"])
def test_reasoning_and_calls_are_trained_after_a_prompt_that_opens_the_block(tmp_path, template):
    tokenizer = chat_tokenizer(tmp_path, template)
    chat = chats.with_tools("reasoning_content")
    chat[-1]["reasoning_content"] = "Done."
    answers = [answer for each in chats.trained_answers(tokenizer, chat, chats.TOOLS) for answer in each]
    assert answers == [
        f"{thought}\n</think>\n\n{text}"
        for thought, text in (("Look.", CALL), ("Clear.", "Yes.<|im_end|>"), ("Done.", "Bye.<|im_end|>"))
    ]


@pytest.mark.long
@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_5"])
def test_answers_without_reasoning_follow_the_prompt_that_turns_it_off(tmp_path, template):
    tokenizer = chat_tokenizer(tmp_path, template, answer_opening="\n</think>\n\n")
    examples = chats.trained_answers(tokenizer, chats.with_tools(), chats.TOOLS)
    assert [answer for each in examples for answer in each] == [CALL, "Yes.<|im_end|>", "Bye.<|im_end|>"]
    chat = data.turns("A?", "1")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat)["input_ids"]
    assert data.encode_chat(chat_tokenizer(tmp_path, template), chat)[0] == theirs


@pytest.mark.long
def test_the_small_models_template_trains_calls_and_refuses_reasoning(tmp_path):
    tokenizer = chat_tokenizer(tmp_path, "qwen3_5_nothink")
    examples = chats.trained_answers(tokenizer, chats.with_tools(), chats.TOOLS)
    assert examples == [[CALL, "Yes.<|im_end|>"], ["Bye.<|im_end|>"]]
    for chat in (chats.with_tools("reasoning_content"), data.turns("A?", "<think>\nHm.\n</think>\n\n1")):
        with pytest.raises(UserError, match="--chat-template qwen3_5"):
            chats.trained_answers(tokenizer, chat)
