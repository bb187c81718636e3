"""A preset gets the ids of its family's original tokenizer, as transformers builds that."""

import json

import keras_hub
import pytest
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.support import data, models, presets
from tpu_tune.checkpoints.exporters import hf_export
from tpu_tune.checkpoints.formats.tokenizer_export import PresetTokenizerWriter
from tpu_tune.checkpoints.opening import open_model

# Merges that cross words, and a word that no merge leads to.
PIECES = ["  ", "    ", "12", "34", "1234", "123", "e ", "he", "'S", "\n\n", ".\n", " x", "é", " zebra"]
CONTROL = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
CONTROL += ["<|python_tag|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEXTS = [
    "the zebra is 1234567",
    "if a:\n    x.\n\n  ",
    "HE'S at the cafe\u0301",
    "a<|python_tag|>b",
    "東京 🙂",
]


class Ranks(TikTokenConverter):
    """How transformers converts Llama 3's own file."""

    @staticmethod
    def load_tiktoken_bpe(_):
        tokens = [bytes([byte]) for byte in range(256)] + [piece.encode() for piece in PIECES]
        return {token: rank for rank, token in enumerate(tokens)}


def llama_3():
    return Ranks(extra_special_tokens=CONTROL).converted()


def merges_of(tokenizer):
    return [tuple(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


def qwen():
    original = transformers.Qwen2Tokenizer(llama_3().get_vocab(), merges_of(llama_3())).backend_tokenizer
    original.add_special_tokens(CONTROL)
    original.add_tokens(["<think>", "</think>"])
    return original


def with_backbone(folder, case):
    name, settings = presets.CASES[case]
    models.write_config(folder, {"class_name": f"{name}Backbone", "config": presets.SIZES | settings})
    return open_model(str(folder)).tokenizer()


def as_preset(folder, case, original):
    kind = getattr(keras_hub.tokenizers, f"{presets.CASES[case][0]}Tokenizer")
    kind(original.get_vocab(), list(map(" ".join, merges_of(original)))).save_to_preset(str(folder))
    return with_backbone(folder, case)


@pytest.mark.parametrize(
    ("case", "original"), [("llama3", llama_3), ("qwen2", qwen), ("qwen3", qwen), ("qwen3-moe", qwen)]
)
def test_ids_are_those_of_pre_training(tmp_path, case, original):
    ours, theirs = as_preset(tmp_path, case, original()), original()
    for text in [*TEXTS, "<think>so</think>"]:
        assert ours.encode(text) == theirs.encode(text).ids, text


@pytest.mark.parametrize(("case", "original"), [("llama3", llama_3), ("qwen2", qwen), ("qwen3", qwen)])
def test_a_hugging_face_export_has_them_too(tmp_path, case, original):
    as_preset(tmp_path / "preset", case, original())
    source = open_model(str(tmp_path / "preset")).source
    out = models.write_config(tmp_path / "hf", source.as_hf()[1])
    hf_export.write_tokenizer(out, source, None)
    exported = transformers.AutoTokenizer.from_pretrained(out)
    assert exported(TEXTS, add_special_tokens=False).input_ids == [original().encode(t).ids for t in TEXTS]


def test_qwens_reasoning_is_trained_with_its_tags_as_tokens(tmp_path):
    ours = as_preset(tmp_path / "qwen3_small", "qwen3", qwen())
    labels = data.encode_chat(ours, data.turns("Who?", "<think>so</think>Me."))[1]
    assert qwen().token_to_id("<think>") in labels


def test_an_export_to_keras_hub_keeps_another_familys_rules(tmp_path):
    original = llama_3()
    original.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)  # As GPT-2 splits.
    transformers.TokenizersBackend(tokenizer_object=original, eos_token=CONTROL[1]).save_pretrained(tmp_path)
    vocabulary = PresetTokenizerWriter(data.tokenizer_in(tmp_path), tmp_path / "tokenizer.model")
    vocabulary.write(tmp_path / "preset", "Llama3Tokenizer")
    ours = with_backbone(tmp_path / "preset", "llama3")
    assert ours.encode(TEXTS[0]) == original.encode(TEXTS[0]).ids != llama_3().encode(TEXTS[0]).ids
