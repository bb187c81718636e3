import keras_hub
import pytest

from tests.support import data, models, presets, runs
from tpu_tune import UserError
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.data.formats.dataset_format import NO_LOSS

CHAT = [{"role": role, "content": text} for role, text in (("user", "Who?"), ("assistant", "The fox."))] * 2


def opened(folder, case, tokenizer):
    name, settings = presets.CASES[case]
    tokenizer.save_to_preset(str(folder))
    models.write_config(folder, {"class_name": f"{name}Backbone", "config": presets.SIZES | settings})
    return open_model(str(folder)).tokenizer()


def assert_same_ids(ours, theirs, texts=presets.PROBES):
    start = [] if theirs.start_token_id is None else [theirs.start_token_id]
    for text in texts:
        assert ours.encode_prompt(text, chat=False) == start + [int(i) for i in theirs(text)], text


@pytest.mark.parametrize(
    ("case", "prompt", "answer"),
    [
        (
            "gemma",
            "<bos><start_of_turn>user\nWho?<end_of_turn>\n<start_of_turn>model\n",
            "The fox.<end_of_turn>",
        ),
        ("llama2", "<s> [INST] Who? [/INST]", "The fox. </s>"),
        ("mistral", "<s> [INST] Who? [/INST]", "The fox.</s>"),
        (
            "llama3",
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nWho?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
            "The fox.<|eot_id|>",
        ),
        ("qwen2", "<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n", "The fox.<|im_end|>"),
        ("qwen3", "<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n", "The fox.<|im_end|>"),
    ],
)
def test_ids_are_kerashubs_and_chats_have_the_familys_format(tmp_path, case, prompt, answer):
    theirs = presets.tokenizer(presets.CASES[case][0])
    ours = opened(tmp_path / "small_instruct", case, theirs)
    if not isinstance(theirs, keras_hub.tokenizers.BytePairTokenizer):  # Those are in test_byte_pairs.py.
        assert_same_ids(ours, theirs)
    assert ours.decode(ours.encode_prompt("Who?")) == prompt
    ids, labels = data.encode_chat(ours, CHAT[:2])
    assert ours.decode([label for label in labels if label != NO_LOSS]) == answer
    assert [label for label in labels if label != NO_LOSS][-1] in ours.stop_ids
    assert data.encode_chat(ours, CHAT)[0][: len(ids)] == ids


@pytest.mark.parametrize("case", ["gemma", "llama2"])
def test_a_long_text_and_a_spelled_token_get_no_stray_spaces(tmp_path, case):
    theirs = presets.tokenizer(presets.CASES[case][0])
    ours, text = opened(tmp_path / "small_instruct", case, theirs), " ".join(presets.TEXT[:2] * 2000)
    assert len(text) > 2**17
    assert data.items([text], ours)[0][0][1:-1] == [int(i) for i in theirs(text)]
    labels = data.encode_chat(ours, data.turns("Who?", f"a{ours.end_token}b"))[1]
    assert labels.count(ours.end) == (case == "llama2")
    assert data.trained_runs(ours, labels)[0].startswith(f"a{ours.end_token}b")


def test_a_base_stays_one_in_its_export_and_ollama_learns_of_its_start_token(id_rows, tmp_path):
    presets.save(tmp_path / "base", "gemma")
    out = runs.train(tmp_path / "base", id_rows, tmp_path / "run", steps=1).export(tmp_path / "out")
    assert not (out / "chat_template.jinja").exists()
    assert '"add_bos_token": true' in (out / "tokenizer_config.json").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"add_dummy_prefix": True},
        {
            "model_type": "unigram",
            "normalization_rule_name": "nmt_nfkc",
            "remove_extra_whitespaces": True,
            "add_dummy_prefix": True,
        },
        {"model_type": "word", "byte_fallback": False, "add_dummy_prefix": True, "user_defined_symbols": ""},
    ],
    ids=lambda options: options.get("model_type", "bpe"),
)
def test_other_kinds_of_sentencepiece(tmp_path, options):
    theirs = keras_hub.tokenizers.GemmaTokenizer(presets.proto(**options))
    known_words = options.get("model_type") == "word"
    assert_same_ids(
        opened(tmp_path / "preset", "gemma", theirs),
        theirs,
        presets.TEXT[:2] if known_words else presets.PROBES,
    )


def test_a_sentencepiece_model_that_would_get_other_ids_is_refused(tmp_path):
    proto = presets.proto(treat_whitespace_as_suffix=True, add_dummy_prefix=True)
    with pytest.raises(UserError, match="other ids than in pre-training"):
        opened(tmp_path, "gemma", keras_hub.tokenizers.GemmaTokenizer(proto))


@pytest.mark.parametrize(("case", "file"), [("gemma", "vocabulary.spm"), ("qwen2", "merges.txt")])
def test_a_damaged_vocabulary_is_named(tmp_path, case, file):
    opened(tmp_path, case, presets.tokenizer(presets.CASES[case][0]))
    path = tmp_path / "assets/tokenizer" / file
    path.write_bytes(b"not what it was")
    with pytest.raises(UserError, match=file):
        open_model(str(tmp_path)).tokenizer()
    path.unlink()
    with pytest.raises(UserError, match=f"{file} is missing"):
        open_model(str(tmp_path)).tokenizer()


@pytest.mark.slow
def test_a_tokenizer_that_kerashub_cannot_hold_is_reported(id_rows, tmp_path, capsys):
    gemma = models.write_model(tmp_path / "base", models.GEMMA | {"rope_theta": 1e4, "rms_norm_eps": 1e-6})
    out = runs.train(gemma, id_rows, tmp_path / "run", steps=1).export(tmp_path / "out", format="keras-hub")
    assert "no tokenizer that a GemmaTokenizer can hold" in capsys.readouterr().err
    assert keras_hub.models.CausalLM.from_preset(str(out)).preprocessor is None
