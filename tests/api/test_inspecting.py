"""`data inspect` for models that cannot be tuned. A tunable one with the same tokenizer is the reference."""

import pytest

import tpu_tune
from tests.support import hub, models
from tests.support.data import turns
from tpu_tune import UserError

ROWS = [{"messages": turns("Hi", "Hello <plan>", "And?", "Bye.")}]
SIZES = {"vocab_size": models.VOCAB, "max_position_embeddings": models.LLAMA["max_position_embeddings"]}


def untunable(folder, config):
    models.write_tokenizer(folder, models.CHATML_STYLE)
    return str(models.write_config(folder, config) if config else folder)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}, **SIZES}, "'novel'"),
        ({"model_type": "novel_vision", "vocab_size": 5, "text_config": SIZES}, "'novel_vision'"),
        (models.LLAMA | {"novel_gate": 2}, "novel_gate"),
        (models.LLAMA | {"quantization_config": {"quant_method": "gptq"}}, "quant"),
        (None, "has no config.json"),
    ],
    ids=["type", "multimodal", "field", "quantized", "no config"],
)
def test_a_tokenizer_is_enough(llama, tmp_path, capsys, config, reason):
    settings = {} if config else {"seq_len": 64}
    expected = tpu_tune.inspect_data(llama, ROWS, **settings)
    assert "cannot be tuned" not in capsys.readouterr().err
    found = tpu_tune.inspect_data(untunable(tmp_path, config), ROWS, **settings)
    assert (found.samples, found.tokens, found.seq_len) == (
        expected.samples,
        expected.tokens,
        expected.seq_len,
    )
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "cannot be tuned" in line]
    assert reason in line


def test_tokens_and_markers_are_added_as_for_a_run(llama, tmp_path, capsys):
    settings = {"chat_template": "gemma4", "add_tokens": ["<plan>"], "system": "Be kind.", "seq_len": 128}
    found = tpu_tune.inspect_data(untunable(tmp_path, None), ROWS, **settings)
    assert "Adding 9 token(s): <plan>, <|turn>, <turn|>" in capsys.readouterr().err
    assert found.target_tokens == len("Hello Bye.") + 3
    assert found.to_dict() == tpu_tune.inspect_data(llama, ROWS, **settings).to_dict()


def test_the_sizes_are_those_of_the_config(tmp_path, capsys):
    model = untunable(tmp_path, {"model_type": "novel", "vocab_size": 400, "n_positions": 48})
    assert tpu_tune.inspect_data(model, [{"input_ids": [1, 2]}], seq_len=64).suggested_seq_len == 48
    assert "beyond the 48 positions" in capsys.readouterr().err
    with pytest.raises(UserError, match="outside the model's vocabulary of 400"):
        tpu_tune.inspect_data(model, [{"input_ids": [1, 400]}])


def test_a_repository_of_tokenizer_files_serves_inspect_alone(tmp_path):
    folder = tmp_path / "repository"
    folder.mkdir()
    untunable(folder, None)
    with hub.serving(folder, tmp_path / "cache"):
        assert tpu_tune.inspect_data("some/tokenizer", ROWS).target_tokens == len("Hello <plan>Bye.") + 2
        with pytest.raises(UserError, match="neither a folder here nor a model"):
            tpu_tune.load("some/tokenizer")


def test_without_a_tokenizer_the_refusal_stands(tmp_path):
    with pytest.raises(UserError, match=r"has no config\.json"):
        tpu_tune.inspect_data(str(tmp_path), ROWS)
    with pytest.raises(UserError, match="'novel'"):
        tpu_tune.inspect_data(str(models.write_config(tmp_path, {"model_type": "novel"})), ROWS)
